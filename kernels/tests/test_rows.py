import torch

from tandem_kernels.rows import (
    Inputs,
    Rows,
    gather_inputs,
    gather_inputs_reference,
    write_runs,
    write_runs_reference,
)


def test_runs_land_where_their_table_says(device):
    table = [7, 0, 1024, 2000, 1024, 3, 0, 1027, 1]
    packet = torch.cat([torch.arange(1, 1029), torch.tensor(table)]).int()
    packet = packet.pin_memory() if device.type == "cuda" else packet
    actual, expected = torch.zeros(2, 2048, dtype=torch.int32, device=device)

    write_runs(actual, packet, 1028, 3)
    write_runs_reference(expected, packet, 1028, 3)

    assert actual.equal(expected)
    assert actual[[0, 1, 7, 1030, 1031, 2002, 2003]].tolist() == [1028, 0, 1, 1024, 0, 1027, 0]


def test_inputs_follow_each_rows_own_length_and_the_rest_is_padding(device):
    tokens = torch.randint(1, 999, (4, 900), dtype=torch.int32, device=device)
    pages = torch.randperm(8 * 57, dtype=torch.int32, device=device).view(4, 2 * 57)
    entries = torch.tensor([[3, 700, 1], [0, 0, 700], [1, 701, 1]], dtype=torch.int32, device=device)
    results = []
    for gather in (gather_inputs, gather_inputs_reference):
        computed = torch.tensor([30, 899, 5, 16], dtype=torch.int32, device=device)
        inputs = torch.full((4, 768), 77, dtype=torch.int32, device=device)
        gather(
            Rows(tokens, pages, None, computed, None, None), entries, 16, Inputs(*inputs[:2], inputs[2:]), 702
        )
        results.append((inputs.tolist(), computed.tolist()))

    assert results[0] == results[1]
    assert computed.tolist() == [730, 900, 5, 17]
    assert inputs[:, 700].tolist() == [tokens[3, 16], 16, pages[3, 1] * 16, pages[3, 58] * 16]
    assert inputs[:, 702].tolist() == [0, 0, -1, -1]
