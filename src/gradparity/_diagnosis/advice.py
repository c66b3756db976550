"""For each cause: what usually lies behind it, and what to try.

Text in `[part: ...]` is shown only if the loop has that part.
"""

import re
from collections.abc import Container

ADVICE = {
    "not_reduced": (
        "The gradient was never averaged over the ranks: check that forward goes through the "
        "wrapper[micro-batches: , that sync is on for the last micro-batch], and that the "
        "parameter was trainable when the model was wrapped."
    ),
    "scaled": (
        "Usually a sum where a mean is due, or a division made twice: check the loss's "
        "normalisation, communication hooks and divide factors."
    ),
    "replicas_differ": (
        "Copies that should be equal have come apart: look for a reduction over the wrong group, "
        "a Replicate label on a partial value, or a seed or step that depends on the rank."
    ),
    "missing": (
        "The ranks lost it: look for a detach, a reentrant checkpoint whose input needs no "
        "gradient[code: , an early zero_grad], or an optimizer that holds other tensors than the "
        "model."
    ),
    "unexpected": (
        "Only the ranks have it: look for a zero gradient where the plain model has none (weight "
        "decay and momentum then move the weight), or a hook that runs on the ranks alone."
    ),
    "non_finite": (
        "Usually an overflow in a low precision, memory that was never initialised, or a division "
        "by an empty shard's count: try fp32 first, then a loss scale."
    ),
    "localized": (
        "Only a part is wrong: check the offsets, padding and order of the shards, and whatever "
        "treats single rows apart, such as a padding index or a vocabulary mask."
    ),
    "precision": (
        "The ranks round more coarsely than was declared: if that is meant, say so with "
        "precision=...; if not, check the mixed-precision policy, autocast and compression hooks."
    ),
    "untied": (
        "The wrapper replaced a shared parameter, as to_empty and tensor parallel do: tie the "
        "weights again afterwards, and keep them in one FSDP unit."
    ),
    "requires_grad": (
        "The wrapper froze or unfroze it, often by making a new Parameter: carry requires_grad "
        "over, or freeze in ref_builder so that both sides do."
    ),
    "not_in_optimizer": (
        "Usually the optimizer was made before the wrapper replaced the parameters: make it "
        "afterwards, from the wrapped model."
    ),
    "collective_mismatch": (
        "The ranks took different paths to this collective: look for a branch on the rank or on "
        "its data near the lines named."
    ),
    "depends_on_split": (
        "Each rank is right about its own batch, but their mean is not the joined batch's result: "
        "divide by the global token count, and synchronise BatchNorm and other batch statistics."
    ),
    "not_accumulated": (
        "Not each micro-batch counts once: move zero_grad, and whatever rescales the sum so far, "
        "out of the loop over micro-batches, and check where that loop starts and ends."
    ),
    "training_mode": (
        "The ranks run in the other mode: look for an eval() or train() in the wrapper, or in code "
        "that loads a checkpoint or validates."
    ),
    "weight_decay": (
        "The two sides decay it differently: check which parameter group it is in, since wrappers "
        "change the names and shapes that groups are chosen by."
    ),
    "hyperparameter": (
        "The two optimizers are set differently: check the parameter groups, the schedule, and "
        "whatever builds or reloads the ranks' optimizer."
    ),
    "optimizer_state": (
        "The ranks' optimizer has lost or changed its state: look for one that is built anew, a "
        "step that is skipped or made twice, or a checkpoint that leaves the state out."
    ),
    "duplicated_data": (
        "Ranks read the same rows: give the loader a DistributedSampler (with drop_last=True, or "
        "it pads with copies), or seed what draws the rows by rank."
    ),
    "other_data": (
        "The ranks do not read what one process reads: check the batch size and accumulation for "
        "each world size, a sampler that is sharded twice, and where a restart resumes the epoch."
    ),
    "first_values": (
        "The ranks do not start from what one process starts from: load with strict=True to find "
        "keys that do not match, such as those without DDP's 'module.' prefix, and fill constant "
        "buffers again after to_empty."
    ),
    "no_process_group": (
        "Each rank trains alone: call init_process_group, or tell the framework to use several "
        "processes. On a CPU, some fall back to one without a word."
    ),
    "not_restored": (
        "The checkpoint did not bring it back: load with strict=True to find keys that do not "
        "match, such as those with DDP's 'module.' prefix, and check which checkpoint is read."
    ),
    "permuted": (
        "The parts are in the wrong order: check how fused weights are cut (query, key and value "
        "each apart), and the order in which shards or heads are joined."
    ),
    "not_zeroed": (
        "The last step's gradient was still there: call zero_grad on everything that holds "
        "gradients, including master copies and buffers of your own."
    ),
    "offset": (
        "The loss is off by a constant: look for a softmax's sum that is reduced twice, as over "
        "logits that were already gathered, or a term that is added without its gradient."
    ),
    "local_norm": (
        "Each rank clipped by the norm of its own shards: take the norm over all ranks, as "
        "clip_grad_norm_ does on DTensors and FSDP1's own method does."
    ),
    "unknown": (
        "No known pattern fits: compare what the two sides do in this stage, and remove one part "
        "of the set-up at a time."
    ),
}


_CLIPPING = (
    "Usually clipping: it is missing on one side, has another threshold, takes the norm of one "
    "rank's shards, or comes before the scaler's unscale_."
)
_HOOK_ON_ONE_SIDE = (
    "Only one side changes it here: give both the same hook, and check that the ranks' version "
    "writes to the wrapped model's own tensors, not to a gathered copy."
)
_IN_FORWARD = {
    "replicas_differ": (
        "Ranks with the same data disagree in forward: look for a partial result that is never "
        "summed, a mean over the local shard, or dropout that is seeded by rank."
    ),
    "scaled": (
        "Usually a sum where a mean is due, or a division made twice: check what the loss, or "
        "the output that the origin names, is divided by."
    ),
    "missing": "It is zero on the ranks: look for a mask, a skipped layer or an empty shard.",
    "localized": (
        "Some ranks have the wrong part: check the offset at which each takes its tokens, "
        "positions or heads."
    ),
    "unknown": (
        "Start at the origin, and compare its forward on the two sides: what is cut, what is "
        "summed over the ranks, and its masks, positions and scales."
    ),
}
BY_STAGE = {
    "setup": {
        "replicas_differ": (
            "The ranks start apart: seed them alike or broadcast from one, and mind the buffers "
            "that no state_dict holds, which to_empty leaves uninitialised."
        ),
        "localized": (
            "Some shards hold other values: check the offsets at which they are cut or loaded, and "
            "that all ranks built the same model before it was sharded."
        ),
        "missing": (
            "The wrapper dropped it or left it at zero: after to_empty, initialise every buffer "
            "too. If it only has another name or place, use Setup(rename=...) or read_params."
        ),
        "unexpected": (
            "The wrapper added or filled it: give the reference the same with "
            "Reference(wrapper=...), or map its name with Setup(rename=...)."
        ),
        "scaled": "The wrapper rescaled or initialised it again: see Setup(own_init=True).",
        "non_finite": "Usually memory that to_empty left: initialise or load it afterwards.",
        "precision": (
            "The wrapper cast it: keep weights and buffers in their own dtype, and leave the "
            "working copy to a mixed-precision policy. Or cast in ref_builder, for both sides."
        ),
        "unknown": (
            "The wrapper changed its values: check how it is cut and loaded. If the wrapper is "
            "meant to initialise it, return Setup(own_init=True)."
        ),
    },
    "loss": _IN_FORWARD,
    "forward": _IN_FORWARD,
    "grad": {
        "replicas_differ": (
            "The replicas were not reduced alike: look for [micro-batches: sync that is off for "
            "the last micro-batch, ]a sum that backward leaves out or takes over the wrong group, "
            "or a Replicate label on a partial value."
        ),
        "missing": (
            "The ranks lost it: look for a detach, a result that is never used, a collective "
            "outside autograd[code: , an early zero_grad], or a checkpoint that recomputes "
            "something else."
        ),
        "unknown": (
            "Start at the origin, and compare its backward on the two sides: custom functions, "
            "hooks, collectives outside autograd, and what a checkpoint recomputes."
        ),
    },
    "after_backward": {
        "scaled": _CLIPPING,
        "replicas_differ": (
            "The hook treats the ranks differently: look for a norm that is not summed over all of "
            "them, or for noise that each draws for itself."
        ),
        "missing": _HOOK_ON_ONE_SIDE,
        "unexpected": _HOOK_ON_ONE_SIDE,
        "unknown": (
            "The gradients were right before the hook: compare its two versions, and mind that "
            "on the ranks it sees shards, which may be flat."
        ),
    },
    "update": {
        "scaled": (
            "Usually another learning rate: check the parameter groups, the schedule, how often "
            "the optimizer and the scheduler step, and whatever rescales gradients in the step."
        ),
        "replicas_differ": (
            "The ranks had the same gradients and stepped differently: look for a step or a "
            "setting that depends on the rank. Stochastic rounding needs one seed on all replicas."
        ),
        "missing": (
            "The ranks did not move it: look for [code: a zero_grad before the step, a skipped "
            "step, or ]an optimizer whose copies are never written back to the model."
        ),
        "non_finite": "Usually an eps that is zero in the optimizer's dtype, or a broken state.",
        "precision": (
            "The ranks' optimizer rounds more coarsely: if that is meant, declare "
            "Precision(optimizer=...); if not, keep its weights and state in fp32."
        ),
        "unknown": (
            "The gradients were right before the step: look for an optimizer that needs whole "
            "tensors (norms, factored moments) but gets shards, or a step that changes gradients."
        ),
    },
    "after_step": {
        "scaled": "Check the hook's rate, how often it runs, and any norm of a shard in it.",
        "replicas_differ": "The hook runs on some ranks only, or uses what only one rank knows.",
        "missing": _HOOK_ON_ONE_SIDE,
        "unexpected": _HOOK_ON_ONE_SIDE,
        "unknown": (
            "The weights were right before the hook: compare its two versions, and mind that on "
            "the ranks it sees shards, which may be flat."
        ),
    },
    "buffer": {
        "scaled": "Usually a statistic that is summed over the ranks where their mean is due.",
        "replicas_differ": (
            "Each rank keeps a statistic of its own rows: all-reduce it before it is used, as "
            "SyncBatchNorm does."
        ),
        "depends_on_split": "Update it from the statistic that was pooled, as forward uses it.",
        "missing": "The ranks never update it: look for eval mode, or a write that goes to a copy.",
        "unexpected": "Only the ranks change it: look for a forward or a hook that only they run.",
        "unknown": (
            "Check how the ranks pool it, and how often it is updated: activation checkpointing "
            "runs each forward twice."
        ),
    },
    "replicas": {
        "replicas_differ": (
            "Look for a gradient that is not reduced over all who hold it, a seed or a step that "
            "depends on the rank, or a checkpoint that only some ranks load. If these are shards "
            "or other stages and no replicas, say so with layouts= or group=."
        ),
    },
    "result": {
        "scaled": "Usually a metric that is summed over the ranks, or divided by one rank's count.",
        "replicas_differ": "Each rank returns a metric of its own rows: reduce it over the ranks.",
        "missing": "Return the same keys at every world size. A rank may also return None.",
        "unexpected": "Return the same keys at every world size. A rank may also return None.",
        "unknown": (
            "Check that the metric is reduced over all ranks, as a sum and a count, and that it "
            "leaves out the copies with which a DistributedSampler pads the last rows."
        ),
    },
}
"""Where a cause has other reasons in one stage than in the rest."""


def advice_for(stage: str, cause: str, parts: Container[str]) -> str:
    """The advice for a cause in a stage, for a training loop that has these `parts`."""
    known = cause if cause in ADVICE else "unknown"  # a report of a later release may have others
    text = BY_STAGE.get(stage, {}).get(known, ADVICE[known])
    return re.sub(r"\[([\w-]+): (.*?)\]", lambda found: found[2] if found[1] in parts else "", text)
