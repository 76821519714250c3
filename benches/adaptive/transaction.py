"""A worker that runs one transaction on pgbench's tables for each task."""

import json
import random
import sys

import psycopg

REPORT = "SELECT sum(abalance) FROM pgbench_accounts WHERE aid BETWEEN %s AND %s"
ACCOUNT = "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = %s"
TELLER = "UPDATE pgbench_tellers SET tbalance = tbalance + 1 WHERE tid = %s"

with psycopg.connect() as connection:
    print(json.dumps({"ready": True}), flush=True)
    for line in sys.stdin:
        account = random.randint(1, 150_000)
        connection.execute(REPORT, (account, account + random.randint(10_000, 50_000)))
        connection.execute(ACCOUNT, (account,))
        connection.execute(TELLER, (account % 20 + 1,))
        connection.commit()
        print(json.dumps({"id": json.loads(line)["id"], "output": ""}), flush=True)
