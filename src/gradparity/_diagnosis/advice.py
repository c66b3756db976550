"""For each cause: what usually lies behind it, and what to try."""

ADVICE = {
    "not_reduced": (
        "The gradient was never averaged over the ranks: check that forward goes through the "
        "wrapper, that sync is on for the last micro-batch, and that the parameter was trainable "
        "when the model was wrapped."
    ),
    "scaled": (
        "Usually a sum where a mean is due, or a division made twice: check the loss's "
        "normalisation, communication hooks and divide factors (in an update: the learning rate)."
    ),
    "replicas_differ": (
        "Copies that should be equal have come apart: look for a reduction over the wrong group, "
        "a Replicate label on a partial value, or a seed or step that depends on the rank."
    ),
    "missing": (
        "The ranks lost it: look for a detach, a reentrant checkpoint whose input needs no "
        "gradient, an early zero_grad, or an optimizer that holds other tensors than the model."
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
        "Not each micro-batch counts once: move zero_grad out of the loop over micro-batches, and "
        "check where that loop starts and ends."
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
        "A constant changes no gradient, but misleads whoever reads the loss: look for a "
        "softmax's sum that is reduced twice, or a term that is added without its gradient."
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


_BY_STAGE = {
    ("after_backward", "scaled"): (
        "Usually clipping: it is missing on one side, has another threshold, takes the norm of "
        "one rank's shards, or comes before the scaler's unscale_."
    ),
    ("update", "scaled"): (
        "Usually another learning rate: check the parameter groups, the schedule, and how often "
        "the optimizer and the scheduler step."
    ),
    ("grad", "replicas_differ"): (
        "The replicas were not reduced alike: check that sync is on for the last micro-batch, and "
        "look for a reduction over the wrong group or a Replicate label on a partial value."
    ),
}


def advice_for(stage: str, cause: str) -> str:
    return _BY_STAGE.get((stage, cause)) or ADVICE.get(cause, ADVICE["unknown"])
