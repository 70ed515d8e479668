"""A Flask view under gunicorn builds its template from source for every request. The twin builds it once."""

from typing import Any

from flask import Flask, render_template, render_template_string
from twin import FIXED

CELL = "{% if row.price > 10 %}<td>{{ row.name | title }}</td>{% else %}<td>{{ row.price }}</td>{% endif %}"
PAGE = "<table>{% for row in rows %}<tr>" + CELL * 12 + "</tr>{% endfor %}</table>"
app = Flask(__name__)
template = app.jinja_env.from_string(PAGE)


@app.get("/items/<int:number>")  # type: ignore[untyped-decorator]
def listing(number: int) -> Any:
    rows = [{"name": f"item {number + row}", "price": row} for row in range(120)]
    if FIXED:
        return render_template(template, rows=rows)
    return render_template_string(PAGE, rows=rows)  # fault
