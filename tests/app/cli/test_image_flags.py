import pytest

from kvplane.app.cli.main import parse
from kvplane.app.processes.api_settings import api_settings_for
from kvplane.common.errors import UserError
from kvplane.dataplane.images.options import DEFAULT_IMAGES_PER_PROMPT

LIMIT = "--limit-mm-per-prompt"


@pytest.mark.parametrize(
    ("words", "count"),
    [
        ([LIMIT, '{"image": 4, "video": 0}'], 4),
        ([LIMIT, '{"image": {"count": 4, "width": 512, "height": 512}}'], 4),
        ([LIMIT, "image=4,audio=0"], 4),
        ([f"{LIMIT}.image", "4", f"{LIMIT}.video=0"], 4),
        ([f"{LIMIT}.video", "0"], DEFAULT_IMAGES_PER_PROMPT),
    ],
)
def test_the_limit_is_read_in_each_of_vllms_forms(words, count):
    served = parse(["serve", "m", *words])
    assert served.model.options.images.limit_mm_per_prompt == count
    assert served.of_router("").images == served.model.options.images


@pytest.mark.parametrize(
    "words",
    [
        *([LIMIT, value] for value in ('{"images": 4}', '{"image": -1}', '{"image": 1.5}', "[4]")),
        *(["--allowed-media-domains", host] for host in ("https://a.example", "*.example", "a:80")),
        ["--image-memory", "0"],
    ],
)
def test_a_value_that_would_not_do_what_it_says_is_refused(words):
    with pytest.raises(UserError, match=words[0]):
        parse(["serve", "m", *words])


def test_hosts_are_kept_as_a_url_spells_them():
    served = parse(["serve", "m", "--allowed-media-domains", "CDN.example", "bü.example", "[::1]"])
    assert served.api.base.allowed_media_domains == ("cdn.example", "xn--b-eha.example", "::1")


def test_only_a_model_that_is_to_see_gets_a_processor(tmp_path):
    def processor(model_type, *flags):
        (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
        served = parse(["serve", "m", *flags])
        return api_settings_for(served.api, tmp_path, served.model.options.images).image_processor

    assert processor("gemma4") is None
    (tmp_path / "processor_config.json").write_text('{"image_processor": {"max_soft_tokens": 70}}')
    assert processor("gemma4").most_span_tokens == 70
    assert processor("gemma4", "--mm-processor-kwargs.max_soft_tokens=140").most_span_tokens == 140
    assert processor("llama") is None
    assert processor("gemma4", "--language-model-only") is None
    assert processor("gemma4", LIMIT, "image=0") is None
