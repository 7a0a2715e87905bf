"""Local stand-ins for what the harness's own tasks fetch: a data set, and a judge."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace


def ask_plugin(model, questions, gen_kwargs, task="scenes", repeats=1):
    """Ask as the harness does. `questions` maps a document's id to its prompt and its images."""
    model.task_dict = {task: {"test": {key: images for key, (_, images) in questions.items()}}}
    requests = []
    for doc_id, (prompt, _) in questions.items():
        arguments = (prompt, gen_kwargs, list, doc_id, task, "test")
        requests += [SimpleNamespace(args=arguments, metadata={})] * repeats
    return model.generate_until(requests)


def write_data_set(folder, splits, subset="default"):
    """`datasets` reads a folder at the hub id's relative path before it asks the hub."""
    import datasets

    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        datasets.Dataset.from_dict(columns).to_parquet(folder / f"{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
    card = json.dumps({"configs": [{"config_name": subset, "data_files": files}]})
    (folder / "README.md").write_text(f"---\n{card}\n---\n")


class Judge(HTTPServer):
    """Gives `reply` to every chat completion."""

    reply = ""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}/v1"


class _Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        message = {"role": "assistant", "content": self.server.reply}
        self.send_response(200 if self.path == "/v1/chat/completions" else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"model": "mock", "choices": [{"message": message}]}).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_judge():
    with Judge(("127.0.0.1", 0), _Completions) as judge:
        threading.Thread(target=judge.serve_forever, daemon=True).start()
        try:
            yield judge
        finally:
            judge.shutdown()
