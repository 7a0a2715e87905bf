"""The routes that only the playground uses. These need no browser."""

import pytest
from PIL import Image

from lown.vision.images import read_image
from support.helpers import answer, demo_request, scene
from support.servers import data_uri, error_of, png

PREVIEW = "/v1/playground/preview"


def test_a_request_can_turn_off_the_servers_speed_ups(serve, demo):
    server = serve(defaults={"cache": "prefix", "prune": "zoo:0.5", "steps": 6})
    for fields, options in [
        ({}, {"cache": "prefix", "prune": "zoo:0.5"}),
        ({"speed_ups": False}, {}),
        ({"speed_ups": False, "cache": "dual"}, {"cache": "dual"}),
    ]:
        expected = answer(demo, demo_request(steps=6, **options)).cost.executed_flops
        assert server.post(**fields).json()["lown"]["executed_flops"] == expected


@pytest.mark.parametrize("body", [b"", b"[1]", b'{"url": 1}', b"\xff", b'{"url": "data:,x"}'])
def test_a_bad_body_gets_no_preview(server, body):
    error_of(server.http.post(PREVIEW, content=body), 400)


def test_a_preview_opens_no_path_and_keeps_the_servers_limits(serve, tmp_path):
    server = serve(api_key="s3cret", max_image_pixels=100)
    scene(0).resize((8, 8)).save(tmp_path / "small.png")
    error_of(server.http.post(PREVIEW, json={"url": str(tmp_path / "small.png")}), 400)
    too_large = server.http.post(PREVIEW, json={"url": data_uri(png(scene(0)))})
    assert "limit of 100 pixels" in error_of(too_large, 400)["message"]
    no_key = {"Authorization": ""}
    error_of(server.http.post(PREVIEW, json={"url": ""}, headers=no_key), 401)
    error_of(server.http.get("/v1/playground", headers=no_key), 401)
    assert server.service.uploads.held == 0


def test_a_preview_has_the_bars_that_the_model_sees(server):
    wide = data_uri(png(Image.new("RGB", (300, 100), "red")))
    view = read_image(server.http.post(PREVIEW, json={"url": wide}).json()["url"])
    assert view.size == (128, 128)
    assert (view.getpixel((64, 0)), view.getpixel((64, 64))) == ((127, 127, 127), (255, 0, 0))
