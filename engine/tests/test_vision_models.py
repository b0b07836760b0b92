"""However a request with pictures is scheduled, it gets the tokens and logprobs of transformers in fp32."""

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from packaging.version import Version
from PIL import Image, ImageDraw
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from option_runs import DEVICES, Runners, floats, one_thread, run, trained  # noqa: F401
from tandem.api.media.families import words_of
from tandem.api.media.pool import Job
from tandem.api.media.processors import load_processor
from tandem.api.tokenizer import Tokenizer
from tandem.models.vision.qwen import lay_out
from tandem.protocol.media import Media, Mosaic
from tandem.protocol.options import Options
from tandem.runner.updates import Update
from tandem.scheduler.request import Client
from tandem.scheduler.task import InvalidRequest
from tandem.weights.source import model_folder
from tandem.worker.engine import Engine
from vision_models import FAMILIES, REAL_WIDTHS, SMOLVLM, asking, drawing, save_model, tiny_vision_model
from vision_runs import NEW, Case, Shown, assert_same, case_of, encoded_tokens, logprobs

WIDE, TALL, LARGE = drawing(1), drawing(2, 33, 80), drawing(3, 200, 130)
FILM = [drawing(seed, 50, 35) for seed in range(10, 16)]
LONG = "and then a question that is longer than any window here"


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, device):
    return case_of(request.param, device)


def three(case):
    return [case.ask("What is", LARGE, LONG), case.ask(WIDE, "or", TALL, "?"), case.ask(LONG)]


@pytest.fixture(scope="module")
def cold(case):
    return run(Engine(case.runners()), three(case))


def test_pictures_and_text_in_one_batch_agree_with_transformers(case, cold):
    for ask, pictures in zip(cold, ([LARGE], [WIDE, TALL], []), strict=True):
        case.check(ask, *pictures)


def test_chunks_may_end_anywhere_and_each_picture_is_encoded_once(case, cold):
    runner, ends = case.runners(step_tokens=11), []
    launch = runner.launch
    runner.launch = lambda step: ends.append(step.starts[-1] + step.counts[-1]) or launch(step)
    engine, asks = Engine(runner), three(case)
    run(engine, asks[:1])
    inside = [end for end in ends for piece in asks[0].media if piece.start < end < piece.end]
    assert bool(inside) != case.sight.whole
    assert_same(run(engine, asks), cold)
    distinct = {piece.pixels.digest: piece.end - piece.start for ask in asks for piece in ask.media}
    assert encoded_tokens(runner) == sum(distinct.values())


def test_a_second_question_needs_no_encoder_and_another_picture_shares_no_page(case, cold):
    runner, page = case.runners(), case.runners.page
    engine, dotted = Engine(runner), LARGE.copy()
    [first] = run(engine, [case.ask(LONG * 2, LARGE, LONG)])
    before = encoded_tokens(runner)
    again, moved = run(engine, [case.ask(LONG * 2, LARGE, LONG[:-4]), case.ask("What is", LARGE, LONG)])
    assert again.cached > first.media[-1].end - page
    assert encoded_tokens(runner) == before
    case.check(again, LARGE)
    assert_same([moved], cold[:1])

    ImageDraw.Draw(dotted).rectangle((90, 0, 110, 129), "black")
    [other] = run(engine, [case.ask(LONG * 2, dotted, LONG)])
    assert other.prompt == first.prompt
    assert other.cached == first.media[0].start // page * page
    case.check(other, dotted)


def test_a_cached_prefix_may_end_inside_a_picture(case):
    """The pages after it are evicted first, and the encoder's result is gone too."""
    runner, page = case.runners(window_cache=False), case.runners.page
    lead = "x" * ((-case.ask(LARGE).media[0].start - 5) % page)
    engine = Engine(runner)
    [whole] = run(engine, [case.ask(lead, LARGE, LONG)])
    pool, kept = engine.scheduler.pool, whole.media[0].start + 5
    pool.release(pool.allocate(pool.size - kept // page), None)
    runner.residence.encoded.forget()
    [rest] = run(engine, [case.ask(lead, LARGE, LONG)])
    assert rest.cached == kept
    assert_same([rest], [whole])


def test_a_stream_goes_on_elsewhere_from_its_prompt_and_output(case, cold):
    ask = three(case)[1]
    run(Engine(case.runners()), [ask], until=lambda: len(ask.output) >= 2)
    assert len(ask.output) < NEW
    assert_same(run(Engine(case.runners()), [ask]), cold[1:2])


def test_a_preempted_request_goes_on_as_it_would_have(case):
    def asks():
        return [case.ask(picture, detail="low", new=2 * page) for picture in (WIDE, TALL)]

    page = case.runners.page
    pages = sum(-(-len(ask.prompt) // page) for ask in asks())
    engine = Engine(case.runners(kv_tokens=(pages + 2) * page, window_cache=False))
    assert_same(run(engine, asks()), run(Engine(case.runners()), asks()))
    assert engine.scheduler.preemptions > 0


def test_a_decode_worker_takes_the_pages_and_encodes_nothing(case, cold):
    pytest.importorskip("openai")  # which these helpers import
    from worker_link import Split, running

    reader = case.runners()
    with running(case.runners(step_tokens=40)) as prefill, running(reader) as decode:
        splits = [Split(prefill, decode, ask.prompt, NEW, media=ask.media) for ask in cold]
        assert [split.result() for split in splits] == [ask.output for ask in cold]
        assert [split.reused for split in splits] == [(0, len(ask.prompt)) for ask in cold]
        assert prefill.metric("encoded_tokens_total") > 0
        assert decode.metric("encoded_tokens_total") == 0


def test_low_detail_takes_fewer_tokens_where_the_model_has_a_choice(case):
    huge = drawing(4, 400, 300)
    low, high = case.ask(huge, detail="low"), case.ask(huge, detail="high")
    has_choice = case.family not in ("llava", "gemma3", "qwen2_vl", "qwen2_5_vl")  # a tiny Qwen's most is low
    assert (len(low.prompt) < len(high.prompt)) == has_choice
    assert len(run(Engine(case.runners()), [low])[0].output) == NEW


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (200, 1), (2, 300)])
def test_slivers_are_served(case, size):
    picture = drawing(5, 60, 60).resize(size)
    [ask] = run(Engine(case.runners()), [case.ask(picture, new=1)])
    assert len(ask.output) == 1


def test_a_typed_placeholder_is_one_token_and_moves_no_picture(case):
    words = words_of(case.folder)["image"]
    typed = f"{words.mark} {words.slot} "
    plain, ask = case.ask(WIDE, TALL), case.ask(typed, WIDE, typed, TALL)
    assert len(ask.prompt) == len(plain.prompt) + 8
    assert [piece.pixels for piece in ask.media] == [piece.pixels for piece in plain.media]
    assert (ask.media[0].start, ask.media[-1].end) == (plain.media[0].start + 4, plain.media[-1].end + 8)
    assert len(run(Engine(case.runners()), [ask])[0].output) == NEW


def test_a_video_agrees_with_transformers(case):
    if case.family == "qwen2_5_vl" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("older releases put the text after a video at positions that the video has taken")
    [ask] = run(Engine(case.runners(step_tokens=37)), [case.ask("See", FILM, LONG)])
    frames = [case.their_processor([frame], return_tensors="pt") for frame in FILM]
    if case.family.startswith("qwen"):
        # The processor repeats a picture in time. In a video, the second of each pair is the next frame.
        patches = torch.stack([frame["pixel_values"].unflatten(1, (3, 2, 16))[:, :, 0] for frame in frames])
        pairs = patches.unflatten(0, (3, 2)).permute(0, 2, 3, 1, 4).reshape(-1, 96)
        film = {
            "pixel_values_videos": pairs,
            "video_grid_thw": frames[0]["image_grid_thw"] * torch.tensor([3, 1, 1]),
        }
        case.check(ask, film=film | ({"second_per_grid_ts": [1.0]} if case.family == "qwen2_5_vl" else {}))
    elif case.family == "llava_onevision":  # a frame is a mosaic's first tile
        case.check(
            ask, film={"pixel_values_videos": torch.stack([f["pixel_values"][:, 0] for f in frames], 1)}
        )
    else:
        [pictures] = run(Engine(case.runners()), [case.ask("See", *FILM, LONG, detail="low")])
        assert_same([ask], [pictures])


def test_a_slow_video_never_takes_more_positions_than_tokens():
    case = case_of("qwen2_5_vl")
    [piece] = case.ask(FILM).media
    slow = replace(piece, pixels=replace(piece.pixels, seconds=9e5))
    assert case.runners.loaded.model.mrope.positions([slow])[-1].tolist() == [piece.end] * 3


def test_windows_of_one_size_lie_together_across_pictures():
    layout = lay_out([(1, 3, 2), (2, 2, 3)], window=2)
    assert layout.windows == [(3, 2), (3, 4)]
    assert layout.order.tolist() == [4, 5, 8, 11, 14, 17, 0, 1, 2, 3, 6, 7, 9, 10, 12, 13, 15, 16]


@pytest.mark.parametrize("family", ["qwen2_5_vl", pytest.param("gemma3", marks=pytest.mark.gpu)])
def test_triton_kernels_agree_with_transformers(family, device):
    """Without a GPU, they run in the interpreter."""
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off")
    case, picture = Case(tiny_vision_model(family), device, attention="triton"), drawing(6, 32, 24)
    [ask] = run(Engine(case.runners()), [case.ask(picture, new=2)])
    case.check(ask, picture)


def test_a_step_encodes_no_more_than_its_budget_of_pixels(monkeypatch):
    case = case_of("idefics3")
    monkeypatch.setattr("tandem.scheduler.scheduler.PIXELS_PER_TOKEN", 5)  # two tiles and a half
    runner, encoded = case.runners(), []
    launch = runner.launch
    runner.launch = lambda step: (launch(step), encoded.append(encoded_tokens(runner)))[0]
    [ask, _] = run(Engine(runner), [case.ask(LARGE, new=1), case.ask(LONG, new=1)])
    assert np.diff([0, *encoded]).tolist() == [2 * 16, 2 * 16, 16]
    case.check(ask, LARGE)


def test_new_weights_get_no_result_of_the_old_encoder(tmp_path):
    old, new = Case(tiny_vision_model("llava")), Case(trained(tmp_path / "new", tiny_vision_model("llava")))
    runner = old.runners()
    run(Engine(runner), [old.ask(WIDE)])
    update = Update("new", runner.residence)
    update.stage(str(new.folder))
    update.commit()
    new.check(run(Engine(runner), [old.ask(WIDE)])[0], WIDE)


def test_a_worker_refuses_media_that_do_not_fit():
    case = case_of("llava_next")
    engine, ask = Engine(case.runners()), case.ask(LARGE)
    [piece] = ask.media
    wrong = {
        "not RGB": {"data": piece.pixels.data[1:]},
        "no pixels of the shape": {"mosaic": Mosaic(9, 9, 0, 0, 1, 1)},
        "out of range": {"std": (1.0, float("nan"), 1.0)},
    }
    cases = [
        (cause, [replace(piece, pixels=replace(piece.pixels, **fields))]) for cause, fields in wrong.items()
    ]
    cases += [("cannot stand", [piece, piece]), ("cannot stand", [replace(piece, end=piece.end + 1)])]
    cases += [("cannot stand", [replace(piece, start=piece.start + 99, end=piece.end + 99)])]
    for cause, media in cases:
        with pytest.raises(InvalidRequest, match=cause):
            engine.accept(replace(ask.submit(0), media=tuple(media)), Client())


def test_clip_embeds_texts_and_pictures_in_one_batch_as_transformers_does(device):
    folder = tiny_vision_model("clip")
    runner, processor, tokenizer = (
        Runners(folder, device)(max_running=8),
        load_processor(folder),
        Tokenizer(folder),
    )
    texts, job = (
        [tokenizer.encode(text, True, 77) for text in ("a cat", LONG)],
        Job(runner.capacity.abilities.sight, True),
    )
    pixels = [
        processor.process(job, link["image_url"]["url"].encode()).pieces[0]
        for link in asking(WIDE, TALL)[0]["content"]
    ]
    pictures = [Shown([0], 0, Options(pool=True), media=(Media(0, 1, one),)) for one in pixels]
    words = [Shown(ids, 0, Options(pool=True)) for ids in texts]
    run(Engine(runner), [pictures[0], *words, pictures[1]])

    padded = torch.tensor([ids + [0] * (len(texts[1]) - len(ids)) for ids in texts])
    floated = AutoImageProcessor.from_pretrained(folder, backend="pil")([WIDE, TALL], return_tensors="pt")
    with torch.no_grad():
        theirs = transformers.CLIPModel.from_pretrained(folder)(input_ids=padded, **floated)
    for asks, expected in ((words, theirs.text_embeds), (pictures, theirs.image_embeds)):
        ours = torch.cat([floats(ask.results.pooled) for ask in asks])
        torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


def test_the_real_smolvlm_sees_what_transformers_sees():
    pytest.importorskip("openai")  # which these helpers import
    from worker_link import Split, running

    case = Case(model_folder(SMOLVLM, weights=True), max_model_len=256)
    circle, question = Image.new("RGB", (400, 300), "white"), "What color is the circle?"
    ImageDraw.Draw(circle).ellipse((100, 50, 300, 250), "red")
    engine = Engine(case.runners(step_tokens=48))
    [ask], [again] = (run(engine, [case.ask(circle, question, detail="low", new=4)]) for _ in range(2))
    assert "red" in case.tokenizer.decode(ask.output, True).lower()
    case.check(ask, circle, do_image_splitting=False)
    assert_same([again], [ask])
    assert (ask.cached, again.cached) == (0, (len(ask.prompt) - 1) // 16 * 16)
    with running(case.runners()) as prefill, running(case.runners()) as decode:
        assert Split(prefill, decode, ask.prompt, 4, media=ask.media).result() == ask.output
        assert decode.load("fetched_tokens") == len(ask.prompt)
        assert decode.metric("encoded_tokens_total") == 0

    # Its thirteen tiles would take a minute on a CPU, so of those only the prompt is compared.
    whole, ours = transformers.AutoProcessor.from_pretrained(case.folder), case.ask(question, circle, "Well?")
    content = [{"type": "text", "text": question}, {"type": "image"}, {"type": "text", "text": "Well?"}]
    text = whole.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    theirs = whole(text=text, images=[circle], return_tensors="np", do_rescale=False, do_normalize=False)
    assert ours.prompt == theirs["input_ids"][0].tolist()
    tiles = theirs["pixel_values"][0].transpose(0, 2, 3, 1).astype(np.uint8)
    assert [piece.pixels.data for piece in ours.media] == [tile.tobytes() for tile in tiles]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_at_real_widths_bf16_under_graphs_is_as_close_to_fp32_as_transformers_own(
    family, tmp_path, monkeypatch
):
    config, pixels = REAL_WIDTHS[family]
    case = Case(save_model(tmp_path, family, config, pixels), "cuda", dtype="bfloat16")
    pictures, replays, replay = (
        [drawing(1, 1024, 1024), drawing(2, 500, 333)],
        [],
        torch.cuda.CUDAGraph.replay,
    )
    runner = case.runners(kv_tokens=16384, step_tokens=1024)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    ask, _ = run(
        Engine(runner), [case.ask(LONG * 20, pictures[0], "and", pictures[1], new=64), case.ask(LONG)]
    )
    assert len(replays) > 2 * 60

    def theirs(dtype):
        case.theirs.to("cuda", dtype)
        return case.their_logprobs(ask, *pictures)[range(64), ask.output].cpu()

    exact = theirs(torch.float32)
    errors = [(one - exact).abs().mean() for one in (torch.tensor(logprobs(ask)), theirs(torch.bfloat16))]
    print(errors)
    assert errors[0] < 1.5 * errors[1]
