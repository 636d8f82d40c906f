from support import read_csv, write_csv, write_lender

import securesplit
from securesplit.core.crypto import matching
from securesplit.server.parties import id_index
from securesplit.server.records.rows import read_rows


def test_a_second_run_does_curve_work_for_the_new_ids_alone(tmp_path, monkeypatch):
    points, real = [], matching._multiply
    monkeypatch.setattr(matching, "_multiply", lambda k, some: points.extend(some) or real(k, some))
    monkeypatch.setattr(id_index.limits, "IDS_A_MESSAGE", 128)
    monkeypatch.setattr(id_index, "_PIECE", 128)
    job = write_lender(tmp_path, train={"epochs": 1}, defenses=[])
    sides = ("labels", "parties.bank", "parties.telco")

    def multiplications(name):
        points.clear()
        cached = {f"{side}.match_cache": "cache" for side in sides}
        securesplit.run(job, tmp_path / name, overrides=cached, in_process=True, quiet=True)
        return len(points)

    assert multiplications("first") > 600 * 6
    for name in ("labels", "bank", "telco"):
        rows = read_csv(tmp_path / f"{name}.csv")
        cells = [[one.replace("c0100", "new") for one in row.values()] for row in rows]
        write_csv(tmp_path / f"{name}.csv", list(rows[0]), cells)
    # Once for the server's blind, and for each party to list it, answer it and be unblinded.
    assert multiplications("second") == 1 + 2 * 3
    first, second = (set(read_rows(tmp_path / name).ids) for name in ("first", "second"))
    assert first ^ second == {"c0100", "new"}
