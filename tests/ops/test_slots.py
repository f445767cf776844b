import torch

from headrace.ops.contracts import Ops
from tests.ops.cases import int32, row_tensors, slot_table

ROWS = [(0, 600), (31, 1), (16, 17), (5, 1)]
COUNTS = [count for _, count in ROWS]


def test_a_batch_holds_each_slots_next_tokens(target):
    table, slots, _ = slot_table(ROWS, target.device)
    rows = row_tensors(slots, COUNTS, target.device, target.pads)
    tokens, pages = table.tokens.tolist(), table.pages.tolist()
    places = [
        (s, p) for s, (done, n) in zip(slots, ROWS, strict=True) for p in range(done, done + n)
    ]
    spare_tokens, spare_rows = rows[2].tokens - len(places), rows[2].rows - len(ROWS)

    for ops in (Ops, target.ops):
        batch = ops.gather_batch(table, *rows)
        assert batch.token_ids.tolist() == [tokens[s][p] for s, p in places] + [0] * spare_tokens
        assert batch.positions.tolist() == [p for _, p in places] + [0] * spare_tokens
        indices = [pages[s][p // 16] * 16 + p % 16 for s, p in places]
        assert batch.cache_indices.tolist() == indices + [-1] * spare_tokens
        assert batch.context_lens.tolist() == [600, 32, 33, 6] + [0] * spare_rows
        assert batch.last_tokens.tolist() == [599, 600, 617, 618] + [618] * spare_rows


def test_advance_appends_only_where_the_gap_has_closed(target):
    for ops in (Ops, target.ops):
        table, slots, _ = slot_table(ROWS, target.device)
        before = table.tokens.clone()
        on_device, starts, _ = row_tensors(slots, [100, 1, 17, 1], target.device)
        appended = ops.advance(table, on_device, starts, int32([7, 8, 9, -1], target.device))

        assert appended.tolist() == [0, 1, 1, 1]
        assert table.computed[slots].tolist() == [100, 32, 33, 6]
        assert table.lengths[slots].tolist() == [600, 33, 34, 7]
        assert table.tokens[slots[1:], [32, 33, 6]].tolist() == [8, 9, 0]
        for slot, (done, count) in zip(slots, ROWS, strict=True):
            assert torch.equal(table.tokens[slot, : done + count], before[slot, : done + count])


def test_drafts_do_not_replace_known_tokens(target):
    for ops in (Ops, target.ops):
        table, slots, _ = slot_table(ROWS, target.device)
        expected = table.tokens.clone()
        drafts = [[slots[1], 31, 5], [slots[1], 32, 6], [slots[1], 33, 7], [slots[3], 6, 8]]
        ops.write_drafts(table, int32(drafts, target.device))
        for slot, position, token in drafts[1:]:
            expected[slot, position] = token
        assert torch.equal(table.tokens, expected)


def test_a_row_keeps_its_tokens_up_to_the_first_wrong_draft(target):
    long = list(range(1, 71))
    # The drafts, the tokens drawn, their limits, and those that are kept.
    rows = [
        ([], [4], [9], [4]),
        ([1, 2, 3], [1, 2, 3, 4], [9] * 4, [1, 2, 3, 4]),
        ([1, 2, 3], [1, 7, 3, 4], [9] * 4, [1, 7]),
        ([1, 2, 3], [1, 2, 3, 4], [9, 9, 3, 9], [1, 2, 3]),
        ([0, 2], [-1, 2, 3], [9] * 3, [0]),
        (long, [*long[:66], 99, *long[67:], 5], [99] * 71, [*long[:66], 99]),
    ]
    drawn, limits = (int32([n for row in rows for n in row[at]], target.device) for at in (1, 2))
    for ops in (Ops, target.ops):
        table, slots, _ = slot_table([(9, 1)] * len(rows) + [(0, 90)], target.device)
        slots, before = slots[:-1], table.tokens.clone()
        for slot, (drafts, *_) in zip(slots, rows, strict=True):
            table.tokens[slot, 10 : 10 + len(drafts)] = int32(drafts, target.device)
        on_device, starts, _ = row_tensors(slots, [len(row[1]) for row in rows], target.device)
        counts = ops.accept_drafts(table, on_device, starts, drawn, limits).tolist()

        for slot, count, (*_, kept) in zip(slots, counts, rows, strict=True):
            assert count == len(kept) == table.lengths[slot] - 10 == table.computed[slot] - 9
            assert table.tokens[slot, : 10 + count].tolist() == before[slot, :10].tolist() + kept
