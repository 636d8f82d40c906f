"""The released code, which is kept as an archive so that these tests need no git history."""

import hashlib

import pytest
from support.releases import archive_of, unpacked

# Each is `git archive COMMIT` of the source folders. Add one for a release; never replace one.
RELEASES = {"ab10618": "32f3f4af2554adc56ce414f3a90a39d9766ad0d38063dd2f3a8216dc729ed58d"}


@pytest.fixture(scope="session", params=RELEASES)
def released(request, tmp_path_factory):
    """The environment in which a child process imports the release as `securesplit`."""
    archive = archive_of(request.param)
    assert hashlib.sha256(archive.read_bytes()).hexdigest() == RELEASES[request.param]
    return unpacked(request.param, tmp_path_factory.mktemp(request.param))
