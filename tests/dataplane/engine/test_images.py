"""The engine's part in images. The hash model fails if it lacks an output that a chunk needs."""

import re
from array import array
from dataclasses import replace

import pytest
from msgspec import structs

from kvplane.dataplane.engine.requests import shedding
from kvplane.dataplane.engine.requests.load import load_of
from kvplane.dataplane.protocol.prefix_hashes import landmark_hashes, short_hash
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission
from support.transfers import Transfer, node
from support.world import COST, World, picture

PROMPT = [0, 1, 2, 2, 2, 2, 2, 1, 0]
CAT, DOG, FOX = (picture(3, 4, which) for which in range(3))


def seeing(make=World, **options):
    shape = {"kv_blocks": 80, "max_num_batched_tokens": 32, "encoder_budget": 4, "encoder_cache": 8}
    return make(**shape | options)


def serve(world, *images, prompt=PROMPT, **fields):
    request = world.submit(prompt, 3, images=images, **fields)
    world.drain()
    world.check_outputs()
    return request


def test_two_images_of_one_size_share_no_block_from_their_first_token_on():
    world = seeing()
    cat, dog, text, cat_again = (serve(world, *images) for images in ([CAT], [DOG], [], [CAT]))
    assert [each.cached_tokens for each in (cat, dog, text, cat_again)] == [0, 2, 2, 8]
    assert len({*cat.account.hashes} & {*dog.account.hashes}) == 1


def test_choices_with_equal_tokens_and_other_images_are_no_twins():
    world = seeing()
    packed = array("i", PROMPT).tobytes()
    images = CAT, CAT, DOG
    choices = [Submission(str(n), packed, 9, 0, images=(each,)) for n, each in enumerate(images)]
    world.requests += world.live.submit_choices(choices, [None] * 3)
    world.drain()
    world.check_outputs()
    first, twin, other = (request.account.hashes for request in world.requests)
    assert first == twin
    assert first[1] != other[1]
    assert [request.encoded_tokens for request in world.requests] == [4, 0, 4]


def test_a_router_names_a_prefix_with_images_as_a_node_does():
    spans = picture(0, 1), CAT, picture(7, 1, which=1)
    request = serve(seeing(), *spans)
    hashes = landmark_hashes("default", request.submission.prompt, [2], spans)
    assert [*hashes.values()] == [*map(short_hash, request.account.hashes[:4])]


@pytest.mark.parametrize(("image", "brings"), [(CAT, True), (DOG, False)])
def test_a_parcel_serves_only_the_images_that_it_was_computed_from(image, brings):
    source, target = seeing(node, piece_bytes=1 << 20), seeing(node)
    request = source.submit(PROMPT, 9, images=(CAT,))
    source.step()
    moved = Transfer(request, source, target).complete().switch(images=(image,))
    target.drain()
    assert (moved.brought_tokens > 0, moved.encoded_tokens == 0) == (brings, brings)


def test_the_same_image_is_not_encoded_again_but_for_another_tenant():
    world = seeing()
    first = serve(world, CAT)
    elsewhere = serve(world, picture(1, 4), prompt=[1] * 6)
    foreign = serve(world, CAT, tenant="other")
    assert [each.encoded_tokens for each in (first, elsewhere, foreign)] == [4, 0, 4]
    encodes = [each for turn in world.turns for each in turn.encodes]
    assert encodes == [(first, 3, 4), (foreign, 3, 4)]


def test_a_cached_prefix_needs_no_encoding():
    world = seeing(encoder_cache=4)
    assert [serve(world, each).encoded_tokens for each in (CAT, DOG, CAT)] == [4, 4, 0]


def test_the_cache_drops_the_output_that_was_read_longest_ago():
    world = seeing(prefix_caching=False)
    images = CAT, DOG, CAT, FOX, CAT, DOG
    assert [serve(world, each).encoded_tokens for each in images] == [4, 4, 0, 4, 0, 4]


def test_a_tenant_with_many_images_drops_its_own_outputs_and_not_anothers():
    world = seeing(prefix_caching=False, encoder_cache=12)
    serve(world, CAT, tenant="quiet")
    for which in range(6):
        serve(world, picture(3, 4, which), tenant="busy", cache_scope=f"salt {which}")
    assert serve(world, CAT, tenant="quiet").encoded_tokens == 0


def test_spans_with_one_digest_and_two_lengths_are_two_outputs():
    world = seeing(prefix_caching=False, encoder_cache=4)
    shorter = structs.replace(CAT, length=1)
    assert [serve(world, each).encoded_tokens for each in (CAT, shorter, DOG)] == [4, 1, 4]


def test_an_output_survives_an_eviction_and_outlasts_those_that_nobody_waits_for():
    world = seeing(max_num_seqs=1, prefix_caching=False)
    victim = world.submit(PROMPT, 9, images=(CAT,), priority=1)
    world.step()
    for image in DOG, FOX:
        world.submit(PROMPT, 1, images=(image,))
    world.drain()
    world.check_outputs()
    assert (victim.preemptions, victim.encoded_tokens) == (1, 4)


def test_when_the_request_that_was_to_encode_leaves_another_with_that_image_does():
    world = seeing(prefix_caching=False)
    world.submit([1], 9)
    world.step(lambda: [world.submit(PROMPT, 2, images=(CAT,)) for _ in range(2)], overlap=False)
    _, leaving, staying = world.requests
    world.live.abort(leaving.id)
    turn = world.step()
    assert turn.decision.asked_ahead
    assert turn.encodes == [(staying, 3, 4)]
    world.drain()
    world.check_outputs()


def test_the_outputs_of_a_request_whose_logits_were_not_numbers_are_made_anew():
    world = seeing()
    world.model.fail_next = True
    assert serve(world, CAT).outcome is Outcome.ERROR
    assert serve(world, CAT).encoded_tokens == 4


@pytest.mark.parametrize(
    ("limits", "images", "words"),
    [
        ({"encoder_budget": 3}, [CAT], "can take 3. .* raise --max-num-encoder-input-tokens to 4"),
        ({"encoder_cache": 2}, [CAT], "needs 4 tokens .* can take 2. .* --encoder-cache-size to 4"),
        ({"whole_spans": True, "max_num_batched_tokens": 3}, [CAT], "--max-num-batched-tokens to"),
        ({"encoder_budget": 0}, [CAT], "takes no images"),
        ({}, [CAT, DOG], "overlap"),
        ({}, [picture(8, 2)], "outside the prompt"),
    ],
)
def test_an_image_that_could_never_be_encoded_is_refused_before_it_queues(limits, images, words):
    world = seeing(**limits)
    refused = world.submit(PROMPT, 3, images=tuple(images))
    assert (refused.outcome, refused.number) == (Outcome.REFUSED, 0)
    assert re.search(words, refused.detail)


def test_queued_pixels_are_bounded_and_a_better_class_displaces_only_requests_with_some(
    monkeypatch,
):
    monkeypatch.setattr(shedding, "MOST_QUEUED_IMAGE_BYTES", 250)
    world = seeing()
    heavy = {"images": (picture(3, 4, size=100),)}
    kept = world.submit_choices(3, PROMPT, 1, priority=1, **heavy)  # they share their pixels
    displaced = world.submit(PROMPT, 1, priority=1, **heavy)
    text = world.submit(PROMPT, 1, priority=2)
    too_many = world.submit(PROMPT, 1, priority=1, **heavy)
    urgent = world.submit(PROMPT, 1, **heavy)
    world.drain()
    assert too_many.rejection is Rejection.QUEUED_IMAGES
    assert displaced.rejection is Rejection.DISPLACED
    assert {each.outcome for each in (*kept, text, urgent)} == {Outcome.LENGTH}
    assert serve(world, picture(3, 4, size=1000)).outcome is Outcome.LENGTH


def test_the_load_that_routers_see_counts_encoding():
    world = seeing()
    world.submit(PROMPT, 1, images=(CAT,))
    load = load_of(world.live, 1, replace(COST, encode_ps=10 * COST.token_ps))
    assert load.queues[0].owed_tokens == len(PROMPT) + 40
