"""schemathesis makes requests, valid and not, from the server's own OpenAPI document."""

import pytest

from support.servers import CHAT, RESPONSES, question

schemathesis = pytest.importorskip("schemathesis")
hypothesis = pytest.importorskip("hypothesis")


@pytest.mark.filterwarnings("ignore")
def test_no_request_gives_a_500(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where the two libraries keep their caches
    server = serve(max_gen_length=4)
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    modes = schemathesis.GenerationMode
    statuses = []

    def call(case):
        reply = case.call()
        assert reply.status_code < 500 and "server_error" not in reply.text, reply.text
        statuses.append(reply.status_code)

    def fuzz(cases, examples, check=call):
        run = hypothesis.given(cases)(lambda case: check(case))
        settings = hypothesis.settings(
            max_examples=examples,
            deadline=None,
            database=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        hypothesis.seed(0)(settings(run))()

    def one_field_at_a_time(case):
        """A whole random body seldom passes the checks, and so seldom reaches the engine."""
        fields = dict(case.body)
        call(case)
        for name, value in fields.items():
            case.body = {"messages" if case.path == CHAT else "input": question(), name: value}
            call(case)

    for path, operations in schema.items():
        if path not in (CHAT, RESPONSES):
            for operation in operations.values():
                fuzz(operation.as_strategy(), 3)
    for path in (CHAT, RESPONSES):
        fuzz(schema[path]["POST"].as_strategy(generation_mode=modes.NEGATIVE), 15)
        statuses.clear()
        fuzz(schema[path]["POST"].as_strategy(), 15, one_field_at_a_time)
        assert statuses.count(200) > 10 and statuses.count(400) > 5
