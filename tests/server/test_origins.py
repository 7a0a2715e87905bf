"""Web pages of other origins. The names here are only headers: nothing connects to them."""

import json

from support.servers import CHAT, error_of

BODY = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
APP = "https://app.example"
ALLOWS = "Access-Control-Allow-Origin"


def post(server, origin, **headers):
    return server.http.post(CHAT, json=BODY, headers={"Origin": origin, **headers})


def preflight(server, origin):
    headers = {"Origin": origin, "Authorization": "", "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Headers"] = "authorization,content-type,x-stainless-os"
    return server.http.options(CHAT, headers=headers)


def test_on_loopback_with_no_key_only_loopback_pages_get_answers(server):
    for origin in (APP, "null", "http://localhost.example", "http://127.0.0.1.example", "http://["):
        for reply in (post(server, origin), preflight(server, origin)):
            assert "--allow-origin" in error_of(reply, 403)["message"]
    for origin in (server.url, "http://localhost:3000", "http://[::1]:8000"):
        reply = post(server, origin, Host="lown")  # as nginx passes a request on
        assert reply.status_code == 200 and ALLOWS not in reply.headers


def test_an_allowed_page_can_read_answers_and_errors(serve):
    server = serve(allowed_origins=(APP,), api_key="k")
    replies = [preflight(server, APP), post(server, APP), post(server, APP, Authorization="")]
    assert [reply.status_code for reply in replies] == [200, 200, 401]
    assert all(reply.headers[ALLOWS] == APP for reply in replies)
    error_of(preflight(server, "https://other.example"), 403)
    # With a key, the playground behind a proxy of any name still works.
    behind_a_proxy = post(server, "https://other.example")
    assert behind_a_proxy.status_code == 200 and ALLOWS not in behind_a_proxy.headers
    assert post(serve(allowed_origins=("*",)), APP).headers[ALLOWS] == "*"


def test_beyond_loopback_a_page_cannot_avoid_the_preflight_by_giving_no_type(serve):
    server = serve(is_loopback=False)
    assert post(server, APP).status_code == 200
    error_of(server.http.post(CHAT, content=json.dumps(BODY), headers={"Origin": APP}), 400)
    assert server.http.post(CHAT, content=json.dumps(BODY)).status_code == 200
