"""Options(move_inputs=False), for a batch that has parts on the CPU."""

from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pack_padded_sequence

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from kit.checks import check_lm, failure, verdict

UNMOVED = gp.Options(move_inputs=False)


class Packing(models.Recurrent):
    def forward(self, ids, lengths):
        packed = pack_padded_sequence(self.embed(ids), lengths, True, enforce_sorted=False)
        return self.head(self.lstm(packed)[1][0][0])


def last_state(model, batch):
    return model(*batch).square().mean()


check = partial(check_lm, builder=Packing, loss_fn=last_state, options=UNMOVED, steps=2)


def batch_on(device, rows=8):
    return torch.randint(models.WORDS, (rows, 6), device=device), torch.randint(1, 7, (rows,))


def test_lengths_stay_on_the_cpu_and_tokens_on_the_device(device):
    report = check(DDP, inputs=batch_on(device), accumulate=2)
    assert report.caveats == {} and not any("not asked" in n for n in report.notes), report
    report = failure(check, p.mean_times(2), inputs=lambda step, rank: batch_on(device, 4))
    assert verdict(report)[::2] == ("grad", "scaled"), report


def test_the_loss_may_move_the_batch_itself(device):
    def loss_fn(model, batch):
        assert all(tensor.is_cpu for tensor in batch)
        return last_state(model, (batch[0].to(device), batch[1]))

    def wrap(model):
        def forward_backward(model, batch):
            (loss := loss_fn(model, batch)).backward()
            return loss

        return gp.Setup(DDP(model), forward_backward=forward_backward)

    check(wrap, inputs=[batch_on("cpu"), batch_on("cpu")], loss_fn=loss_fn)


def test_equal_data_is_still_refused(device):
    batch = batch_on(device)
    with pytest.raises(gp.HealthCheckError, match="equal data"):
        check(DDP, inputs=lambda step, rank: batch)
