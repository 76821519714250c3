"""Counts the words of a text in the background. Run `hotpool serve` and `flask run` here."""

from collections import Counter
from pathlib import Path

import flask
import hotpool

app, client, worker = flask.Flask(__name__), hotpool.Client(), hotpool.Worker()
app.register_error_handler(hotpool.NotFound, lambda error: (str(error), 404))
app.register_error_handler(hotpool.PoolFull, lambda error: (str(error), 429))


@app.post("/reports")
def start_report() -> tuple[dict[str, str], int]:
    return {
        "id": client.submit("jobs", flask.request.get_data(as_text=True), function="count")
    }, 202


@app.get("/reports/<id>")
def show_report(id: str) -> dict[str, object]:
    task = client.get(id)
    words = client.result(id) if task["state"] == "succeeded" else None
    return {"state": task["state"], "progress": task.get("progress"), "words": words}


@worker.function
def count(text: str, task: hotpool.RunningTask) -> dict[str, int]:
    words, pages = Counter[str](), text.split("\f")
    for number, page in enumerate(pages, 1):
        words.update(page.lower().split())
        task.progress(number / len(pages), f"page {number} of {len(pages)}")
    # The key makes one follow-up job, however often this one is retried.
    client.submit("jobs", task.id, function="announce", idempotency_key=task.id)
    return dict(words.most_common(3))


@worker.function
def announce(report: str) -> None:
    Path(f"{report}.txt").write_text(f"Report {report} is ready.\n")


if __name__ == "__main__":
    worker.run()
