"""Each party's folder gives a report of what that party knows."""

import json
from concurrent.futures import ThreadPoolExecutor

from boards import report_of
from commands import customers, hansa, result_of, two_sites, write
from federation import free_port

from hansa.cli.console import Console
from hansa.launch.job_file import TableFile
from hansa.launch.job_yaml import parse_job
from hansa.launch.joining import Joining
from hansa.launch.serving import serve
from hansa.site import Site


def test_real_sites_see_their_own_gain_and_the_coordinator_only_the_whole(tmp_path):
    job, port = parse_job({"table": {"label": "churn"}, "model": "linear", "rounds": 5}), free_port()
    assert hansa("provision", tmp_path / "keys", "--hub", "localhost", "--site", "north", "--site", "south").status == 0

    def join(file):
        site = Site(f"https://localhost:{port}", tmp_path / "keys" / file.stem, tmp_path / file.stem, patience=120)
        return Joining(site, job, TableFile(file=str(file)), None, Console()).join()

    with ThreadPoolExecutor() as pool:
        joined = pool.map(join, two_sites(tmp_path))
        pooled = serve(job, tmp_path / "keys/hub", f"127.0.0.1:{port}", tmp_path / "hub", Console()).validation["auc"]
        own = next(joined).sites["north"].federated["auc"]

    at_hub, at_north = report_of(tmp_path / "hub"), report_of(tmp_path / "north")
    assert f"2 sites trained one model, whose AUC is {pooled.value:.3f} on {pooled.rows} held-out rows" in at_hub
    assert "ROC curve" in at_hub and "between real sites" in at_hub and "Alone" not in at_hub
    assert "At north, the federated model scores" in at_north and f"AUC {own.value:.3f} against" in at_north
    assert f"On {own.rows} of this site's held-out rows" in at_north and "south" not in at_north
    messages = (tmp_path / "north/sent.jsonl").read_text().count("\n")
    assert f"The site's log has {messages} messages" in at_north
    heard = json.loads((tmp_path / "hub/sites.json").read_text())["sites"]
    assert [name for name, site in heard.items() if site["seen"]] == ["north", "south"]


def test_a_vertical_partner_sees_no_scores(tmp_path):
    rows = customers(200, 1)
    files = write(tmp_path / "bank.csv", rows, ["customer", "plan", "churn"]), tmp_path / "shop.csv"
    write(files[1], rows[:160], ["customer", "age"])
    options = "--id", "customer", "--label", "churn", "--model", "linear", "--rounds", 5, "--out", tmp_path / "run"
    auc = result_of("vertical", "train", *files, *options)["validation"]["auc"]
    at_bank, at_shop = report_of(tmp_path / "run"), report_of(tmp_path / "run/partners/shop")
    assert f"the model of bank: AUC {auc:.3f} against" in at_bank and "80% of the rows of bank" in at_bank
    assert "From shop to bank" in at_bank and "Label leakage" in at_bank
    assert "shop helped to train the joint model for 5 rounds." in at_shop and "AUC" not in at_shop


def test_a_notice_names_a_file_but_not_its_folder(tmp_path):
    rows = customers(60, 1)
    file = write(tmp_path / "a b/north.csv", [rows[0] | {"churn": ""}, *rows[1:]])
    result_of("train", file, "--label", "churn", "--rounds", 1, "--out", tmp_path / "run")
    notices = report_of(tmp_path / "run").partition("Notices on")[2].partition("What left")[0]
    assert "north.csv" in notices and tmp_path.name not in notices
