"""Each invoice looks up a customer's orders in a column with no index. The twin has the index."""

import json
import time
from typing import Any

import sqlalchemy
from twin import FIXED, report

STEPS = 130
engine = sqlalchemy.create_engine("sqlite://")
metadata = sqlalchemy.MetaData()
orders = sqlalchemy.Table(
    "orders",
    metadata,
    sqlalchemy.Column("customer", sqlalchemy.Integer, index=FIXED),
    sqlalchemy.Column("cents", sqlalchemy.Integer),
)
FILL = """INSERT INTO orders WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT 200000)
SELECT i % 5000, i FROM n"""


def orders_of(connection: Any, customer: int) -> Any:
    return connection.execute(orders.select().where(orders.c.customer == customer)).fetchall()  # fault


def invoice(rows: Any) -> str:
    instalments = [{"month": month, "due": row.cents / 360} for row in rows for month in range(360)]
    return json.dumps(instalments)


with engine.connect() as connection:
    metadata.create_all(connection)
    connection.exec_driver_sql(FILL)
    started = time.perf_counter()
    for customer in range(STEPS):
        invoice(orders_of(connection, customer))
    report(started, STEPS)
