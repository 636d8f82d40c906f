"""docs/how-to/databases.md against a real PostgreSQL."""

import contextlib
import datetime
import json
import re
import shlex
import sqlite3
import uuid
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support import ROOT, background, command, free_address, postgres, read_csv, wait_until

import securesplit
from securesplit.client.consent import Consent, ConsentError
from securesplit.client.hook import Hook
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.checking import checked_party
from securesplit.core.config.loader import load_job
from securesplit.core.config.table import TableConfig
from securesplit.core.tables.sources.live import LiveTable
from securesplit.core.tables.table import open_table
from securesplit.proto import messages as m
from securesplit.server.parties.admission import AdmissionQueue, welcome_to

PAGE = (ROOT / "docs/how-to/databases.md").read_text()
RUN, SERVER, CLIENT = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
PASSWORD, WRONG = "correct:horse@9/%", "battery-staple-7"
ADDRESS = "postgresql://reader@127.0.0.1/crm"
SQL = "x'); drop table subscribers; --"
ROWS, BANK = 300, ["customer", "cards"]


def arguments(block, address=""):
    return shlex.split(block.replace("\\\n", "").replace("127.0.0.1:7443", address))[1:]


def people():
    """Subscribers with a column of each type and gaps in all, and their outcomes."""
    random = np.random.default_rng(0)
    for number in range(ROWS):
        spent, days, luck = random.normal(size=3)
        zone = datetime.timezone(datetime.timedelta(hours=int(random.integers(-11, 12))))
        seen = datetime.datetime(2024, 6, 1, tzinfo=zone) + datetime.timedelta(90 * days)
        cells = [Decimal(f"{50 + 10 * spent:.3f}"), random.normal() / 3e5, bool(luck > 0)]
        cells += [seen.date(), seen, uuid.UUID(int=number % 3), f'a,"b"\n\\N\t{number % 2}']
        gappy = [None if random.random() < 0.05 else cell for cell in cells]
        late = "yes" if spent + days + luck > 0.5 else "no"
        yield (f"c{number}", ("basic", "größe")[number % 2], *gappy), (f"c{number}", number, late)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The page's job, trained by its command."""
    folder = tmp_path_factory.mktemp("databases")
    subscribers, outcomes = zip(*people(), strict=True)
    with contextlib.closing(sqlite3.connect(folder / "loans.db")) as loans, loans:
        loans.execute("CREATE TABLE outcomes (customer, age, 'default')")
        loans.executemany("INSERT INTO outcomes VALUES (?, ? % 60, ?)", outcomes)
    (folder / "exports").mkdir()
    bank = pd.DataFrame([(id_, len(late) + n % 3) for id_, n, late in outcomes], columns=BANK)
    for part in (0, 1):
        bank[part::2].to_parquet(folder / f"exports/bank-{part}.parquet", index=False)
    (folder / "job.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    with postgres.running(PASSWORD) as server, pytest.MonkeyPatch.context() as patch:
        with server.connect("postgres") as owner:
            owner.execute("CREATE DATABASE crm")
            # It may write, so only the client keeps its queries from doing so.
            owner.execute(f"CREATE USER reader SUPERUSER PASSWORD '{PASSWORD}'")
            owner.execute("ALTER USER reader SET DateStyle = 'SQL, MDY'")
        with server.connect("crm") as owner:
            owner.execute(
                """CREATE TABLE subscribers (customer text, plan text, spent numeric, rate float8,
                roams bool, joined date, seen timestamptz, region uuid, note text)"""
            )
            insert = f"INSERT INTO subscribers VALUES ({', '.join(['%s'] * 9)})"
            owner.cursor().executemany(insert, subscribers)
        patch.chdir(folder)
        patch.setenv("PGPORT", server.port)
        patch.setenv("CRM_PASSWORD", PASSWORD)
        trained = command(*arguments(RUN))
        assert trained.returncode == 0, trained.stderr
        yield SimpleNamespace(folder=folder, database=server, said=trained.stdout + trained.stderr)


@pytest.fixture(scope="module")
def live(site):
    address = free_address()
    with background(site.folder) as start:
        server = start(*arguments(SERVER, address))
        client = start(*arguments(CLIENT, address), "--reasons")
        start(
            *("client", "--serve", f"--server={address}", "--insecure", "--name=bank"),
            *("--out=run/parties/bank", "--data=exports/bank-*.parquet", "--id=customer"),
        )
        server.wait_for("is serving", 2)
        with securesplit.Client(address, insecure=True) as caller:

            def ask(*ids):
                return caller.predict(ids, columns={"age": [40] * len(ids)})

            yield SimpleNamespace(ask=ask, caller=caller, server=server, client=client)


def keys(query, **more):
    given = {"database": ADDRESS, "query": query, "password_env": "CRM_PASSWORD"}
    return TableConfig.parse(given | more, "The keys")


def execute(site, sql, *values):
    with site.database.connect("crm") as owner:
        owner.execute(sql, values)


def add_twin(site, id_, of):
    columns = "plan, spent, rate, roams, joined, seen, region, note"
    sql = f"INSERT INTO subscribers SELECT %s, {columns} FROM subscribers WHERE customer = %s"
    execute(site, sql, id_, of)


def answered(row):
    return not row.error and not (row.status == "partial" and "telco" in row.parties)


def test_a_query_gives_the_model_of_its_export(site):
    export = "COPY (SELECT * FROM subscribers ORDER BY md5(customer)) TO STDOUT CSV HEADER"
    with site.database.connect("crm") as owner:
        owner.execute("SET TimeZone = 'Asia/Kolkata'")
        with owner.cursor().copy(export) as copy:
            (site.folder / "telco.csv").write_bytes(b"".join(copy))
    with contextlib.closing(sqlite3.connect("loans.db")) as loans:
        pd.read_sql("SELECT * FROM outcomes ORDER BY age", loans).to_csv("labels.csv", index=False)
    labels = {"path": "labels.csv", "id": "customer", "column": "default", "features": ["age"]}
    bank = pd.read_parquet("exports").set_index("customer")
    parties = {"bank": {"data": bank}, "telco": {"path": "telco.csv"}}
    parties = {name: party | {"id": "customer"} for name, party in parties.items()}
    job = {"format": 2, "labels": labels, "parties": parties}
    result = securesplit.run(job, "exported", quiet=True)
    assert result["auc"] > 0.6
    ours, theirs = (read_csv(site.folder / run / "predictions.csv") for run in ("run", "exported"))
    assert ours == theirs
    query = {"database": ADDRESS, "query": "table subscribers", "password_env": "CRM_PASSWORD"}
    answers = [
        securesplit.predict(run, {"labels": "labels.csv", "bank": bank, "telco": rows})
        .to_polars()
        .sort("id")
        for run, rows in {"run": query, "exported": "telco.csv"}.items()
    ]
    assert len(answers[0]) >= ROWS and answers[0].equals(answers[1])


@pytest.mark.parametrize(
    ("query", "more", "said"),
    [
        ("select * from subscribers for update", {}, "read-only transaction"),
        ("delete from subscribers returning *", {}, "one SELECT"),
        ("select pg_sleep(60) as id", {"query_seconds": 0.2}, r"no answer within 0\.2 s"),
        ("select 1 / (n - 900) as id from generate_series(1, 999) n", {}, "division by zero"),
        ("select 1", {"password_env": "UNSET_HERE"}, "password_env names is not set"),
    ],
)
def test_a_query_only_reads_and_ends_in_time(site, query, more, said):
    with pytest.raises(securesplit.InputError, match=said):
        open_table(keys(query, **more))


@pytest.mark.parametrize(
    ("column", "held"),
    [
        ("n", "7"),
        ("n::numeric", "7"),
        ("md5(n::text)::uuid", "8f14e45f-ceea-167a-5a36-dedd4bea2543"),
    ],
)
def test_text_that_is_no_value_of_the_id_column_matches_nothing(site, column, held):
    table = LiveTable(keys(f"select {column} as id from generate_series(1, 9) n"))
    odd = [SQL, "9" * 30, "\0", "\u0667", "", "NULL", '{"a",']
    assert table.fetch({"id": [*odd, held]}, 60) == (["id"], [[held]])


def test_a_look_up_sees_the_newest_rows_and_ids_stay_text(site, live):
    assert [answered(row) for row in live.ask("c1", "new", SQL)] == [True, False, False]
    add_twin(site, "new", "c1")
    add_twin(site, SQL, "c2")
    new, one, odd, two, wide = live.ask("new", "c1", SQL, "c2", "c%")
    assert answered(new) and answered(odd) and not answered(wide)
    scores = [row.contributions["telco"] for row in (new, one, two, odd)]
    assert scores[0] == scores[1] != scores[2] == scores[3]
    # Two rows for one id spoil no other's answer.
    add_twin(site, "new", "c2")
    assert [answered(row) for row in live.ask("new", "c1")] == [False, True]
    execute(site, "DELETE FROM subscribers WHERE customer = %s", "new")
    sent = (site.folder / "run/parties/telco/sent.jsonl").read_text().splitlines()
    ids = {id_ for entry in map(json.loads, sent) for id_ in entry.get("ids", ())}
    assert {"c1", "new", SQL} <= ids and "c%" not in ids


def test_look_ups_answer_frames_as_the_stored_rows_do(site, live):
    frame = pd.DataFrame({"customer": [f"c{n}" for n in range(50)], "age": range(20, 70)})
    query = {"database": ADDRESS, "password_env": "CRM_PASSWORD"}
    query["query"] = "select * from subscribers where customer ~ '^c[1-4]?[0-9]$'"
    data = {"labels": frame, "bank": "exports", "telco": query}
    stored = securesplit.predict("run", data).to_pandas()
    served = live.caller.predict(frame["customer"], columns=frame).to_pandas()
    expected = stored.set_index("id").loc[served["id"], "p_yes"]
    assert served["p_yes"].tolist() == pytest.approx(expected.tolist(), abs=1e-6)


def test_an_outage_gives_partial_and_mends(site, live):
    def assert_partial():
        (row,) = live.ask("c1")
        assert (row.status, row.parties) == ("partial", ("telco",))

    def assert_mended():
        (row,) = wait_until(lambda: [*filter(answered, live.ask("c1"))])
        assert row.contributions["telco"] == before.contributions["telco"] != 0

    (before,) = live.ask("c1")
    site.database.stop()
    assert_partial()
    site.database.start()
    assert_mended()
    with site.database.frozen():
        assert_partial()
        assert_partial()
    assert_mended()
    assert live.client.output.count("work again") >= 2
    assert "no answer within 5 s" in live.client.output


def test_a_restart_between_two_calls_costs_no_answer(site):
    table = LiveTable(keys("select 'a' as id, pg_backend_pid()"))
    _, ((_, process),) = table.fetch({"id": ["a"]}, 60)
    execute(site, "SELECT pg_terminate_backend(%s, 60000)", int(process))
    assert table.fetch({"id": ["a"]}, 60)[1][0][1] != process


def test_both_sides_must_agree_and_the_partners_limits_count(site):
    job = load_job("job.yaml")
    own = job.parties["telco"].model_copy(update={"live": True})
    folder, consent = site.folder / "run/parties/telco", Consent(max_ids=3, max_queries=2)
    settings = PartySettings("telco", own, folder, serving=True, consent=consent)
    party = checked_party(settings, Hook()).party
    job = job.updated("model", embedding=1).updated("privacy", label_epsilon=1)
    admission = AdmissionQueue(welcome_to(job, party.hello().run_id, True), job.party_names)
    assert "serving.reveal_ids_to" in admission.refusal(party.hello()).reason
    with pytest.raises(securesplit.InputError, match="blind"):
        load_job("job.yaml", {"serving": {"blind": True, "reveal_ids_to": ["telco"]}})
    party.handle(admission.welcome)
    for request in (m.ListIds(0), m.ListRecords(0), m.Embed(1, np.zeros(1, int))):
        with pytest.raises(ConsentError, match="without --live"):
            party.handle(request)
    assert party.handle(m.Lookup(2, ("nobody", "c5", "c6"))).held in [(1, 2), (2, 1)]
    with pytest.raises(ConsentError, match="--max-ids"):
        party.handle(m.Lookup(3, ("another",)))
    with pytest.raises(ConsentError, match="--max-queries"):
        party.handle(m.Lookup(4, ("c5",)))


def test_a_password_is_nowhere(site, live, monkeypatch):
    said = site.said + live.server.output + live.client.output
    (secret := site.folder.with_name("secret")).write_text(f"{WRONG}\n")
    settings = ["parties.telco.password_env=null", f"parties.telco.password_file={secret}"]
    failed = command("run", "job.yaml", "--out=failed", *(f"--set={one}" for one in settings))
    assert failed.returncode == 2 and "password authentication failed" in failed.stderr
    secret.write_text(f"{PASSWORD}\n")
    assert open_table(keys("select 1 as id", password_env=None, password_file=secret)).ids == ["1"]
    # A serving server keeps writing and renaming a partial file.
    files = [path for path in site.folder.rglob("*") if path.suffix != ".partial"]
    stored = {path: path.read_bytes() for path in files if path.is_file()}
    everything = b"".join([*stored.values(), (said + failed.stdout + failed.stderr).encode()])
    assert b"CRM_PASSWORD" in everything
    assert b"horse" not in everything and WRONG.encode() not in everything
    servers = [text for path, text in stored.items() if path.parent.match("run/server")]
    assert servers and not any(b"subscribers" in text for text in servers)
