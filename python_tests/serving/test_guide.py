"""Runs the commands of docs/production.md in order, on a free port."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import shop
from processes import ROOT
from servers import serve_model, wait_until

from dclmdb_ext import Recommender
from dclmdb_ext import __main__ as commands


def write_exports():
    """Writes the order and catalogue CSV files, and returns the log and the catalogue.

    Each customer has four orders. Every fifth customer's orders include the postage item "POST".
    Item i0 is discontinued, so catalogue.csv omits it.
    """
    log = shop.generate_orders()
    log["order_id"] = log.user + "-" + (log.groupby("user").cumcount() % 4).astype(str)
    log["time"] = log.groupby("order_id").time.transform("first")
    postage = log[log.user.str.endswith(("0", "5"))].drop_duplicates("order_id").assign(item="POST")
    log = pd.concat([log, postage]).sort_values("time", ignore_index=True).assign(quantity=1)
    log = log.rename(columns={"user": "customer_id", "item": "sku", "time": "order_date"})
    log["order_date"] = pd.Timestamp("2026-03-01") + pd.to_timedelta(log["order_date"] * 9, "min")
    Path("orders").mkdir()
    for day, rows in log[:-100].groupby(log["order_date"].dt.date):
        rows.to_csv(f"orders/{day}.csv", index=False)
    log[-150:].to_csv("today.csv", index=False)
    catalogue = shop.generate_catalogue().drop(columns="labels")
    catalogue.loc[88] = "POST", "Postage", "fees", "shop"
    catalogue["price"], catalogue["margin"] = catalogue.index / 2, catalogue.index % 6 / 10
    catalogue["in_stock"] = ["no" if index % 7 == 1 else "yes" for index in catalogue.index]
    catalogue[1:].to_csv("catalogue.csv", index=False)
    return log, catalogue.set_index("sku")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_production_guide_commands_succeed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (log, catalogue), guide = write_exports(), (ROOT / "docs/production.md").read_text()
    Path("rules.toml").write_text(re.search(r"^```toml\n(.*?)^```", guide, re.S | re.M)[1])
    blocks = re.findall(r"^```sh\n(.*?)^```", guide, re.S | re.M)
    server, responses, knows_u12 = None, [], []
    with contextlib.ExitStack() as stack:
        for arguments in map(shlex.split, "".join(blocks).replace("\\\n", " ").splitlines()):
            if arguments[0] == "curl":
                substituted = [
                    argument.replace("http://127.0.0.1:8000", server.url) for argument in arguments
                ]
                token = Path("token").read_text().strip()
                substituted = [argument.replace("$(cat token)", token) for argument in substituted]
                assert sum(argument.startswith(server.url) for argument in substituted) == 1
                responses.append(
                    json.loads(subprocess.check_output([*substituted, "-s", "--noproxy", "*"]))
                )
            elif arguments[:3] == ["dclmdb", "serve", "--model"]:
                # `run_server` adds `--port 0`, which overrides the port in the guide.
                server = stack.enter_context(serve_model(*arguments[3:-1], no_token=False))
                server.http.headers["authorization"] = f"Bearer {Path('token').read_text().strip()}"
            else:
                previous_version = server and server.http.get("/health").json()["version"]
                speed_flags = ["--dim", "16", "--epochs", "8"] * (arguments[1] == "train")
                monkeypatch.setattr(sys, "argv", [*arguments, *speed_flags])
                assert arguments[0] == "dclmdb" and commands.main() == 0, arguments
                if server and arguments[1] != "recommend":
                    wait_until(
                        lambda s=server, version=previous_version: (
                            s.http.get("/health").json()["version"] != version
                        )
                    )
                    knows_u12.append(not server.http.get("/recommend?user=u12").json()["fallback"])

    *lists, health = responses
    first_page, second_page, anonymous, similar, session, basket = (x["items"] for x in lists)
    email, earlier = pd.read_csv("email.csv"), log[:-100]
    assert capsys.readouterr().err.count("'POST' ('Postage') looks like a fee") == 1
    barred = {"POST", "i0", *catalogue.index[catalogue.in_stock == "no"]}
    assert not barred & {*email.item, *(item for response in lists for item in response["items"])}
    assert not barred & set(Recommender.load("runs/shop").recommend_for([], 100).item)

    owned = set(earlier.query("customer_id == 'u12'").sku)
    assert first_page[0] == "i81" and len(home := {*first_page, *second_page}) == 12
    assert len(home & owned) <= 2 and len(anonymous) == 6 and lists[2]["fallback"]
    assert set(shop.get_departments(similar)) == {3} and catalogue.brand[similar].nunique() == 4
    assert catalogue.price[similar].max() < 23.5 and catalogue.price[basket].max() <= 15
    assert len(session) == 4 and len(basket) == 3 and not {"i3", "i47"} & {*session, *basket}
    assert set(email.groupby("user").size()) == {6} and set(email.version) == {lists[0]["version"]}
    assert email.merge(earlier, left_on=["user", "item"], right_on=["customer_id", "sku"]).empty
    assert health["updates"] == 1 and knows_u12 == [True, False, False]
