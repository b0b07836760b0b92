import pytest
import torch

from tandem_kernels import drafts
from tandem_kernels.rows import Rows


def rows_of(texts, device, context=2200):
    tokens = torch.full((len(texts), context), -7, dtype=torch.int32, device=device)
    for row, text in zip(tokens, texts, strict=True):
        row[: len(text)] = torch.tensor(text)
    known = torch.tensor([len(text) for text in texts], dtype=torch.int32, device=device)
    return Rows(tokens, None, known, known + 2, None, None)


def table(rows, device):
    return torch.tensor([[row, 4 * at, 4] for at, row in enumerate(rows)], dtype=torch.int32, device=device)


@pytest.mark.parametrize("repeat", [drafts.repeat, drafts.repeat_reference])
@pytest.mark.parametrize(
    ("text", "draft"),
    [
        ([5], [5, 5, 5]),
        ([1, 2, 3], [3, 3, 3]),
        ([1, 2, 1, 2, 1], [2, 1, 2]),
        ([1, 2, 7, 8, 9, 2, 6, 1, 2], [7, 8, 9]),
        ([1, 2, 7, 1, 2, 8, 4, 4, 1, 2], [8, 4, 4]),
        ([1, 2, 7, 8, 9, *[0] * 2100, 2, 3, 1, 2], [7, 8, 9]),
    ],
    ids=["one token", "no match", "a loop", "the longest", "the latest", "far back"],
)
def test_a_draft_repeats_what_followed_the_best_match(repeat, text, draft, device):
    rows = rows_of([[3, 3], text], device)
    repeat(rows, table([1], device), 3)
    assert rows.tokens[1, : len(text) + 4].tolist() == [*text, *draft, -7]
    assert rows.tokens[0, :3].tolist() == [3, 3, -7]


def test_the_kernel_drafts_as_its_reference_on_random_text(device):
    texts = [torch.randint(3, (length,)).tolist() for length in (2, 7, 8, 9, 60, 2048, 2049)]
    exact, found = rows_of(texts, device), rows_of(texts, device)
    drafts.repeat_reference(exact, table(range(7), device), 8)
    drafts.repeat(found, table(range(7), device), 8)
    assert found.tokens.equal(exact.tokens)


@pytest.mark.parametrize("judge", [drafts.judge, drafts.judge_reference])
def test_a_row_stops_at_a_draft_that_was_not_drawn(judge, device):
    rows, out = rows_of([[1, 2, 3], [9], [4, 5]], device), torch.zeros(3, dtype=torch.int32, device=device)
    step_tokens = torch.tensor([0, 0, 5, 0, 0, 3, 6, 3], dtype=torch.int32, device=device)
    judge(rows, table([2, 0], device), step_tokens, 2, out)
    assert rows.computed.tolist() == [2, 3, 4]
    assert out.tolist() == [-1, -1, 0]
