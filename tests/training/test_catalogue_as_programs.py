"""Each set-up of the catalogue gets the same verdict, cause and origin as a program."""

import pytest

import gradparity as gp
from catalogue import ENTRIES, REPORTED
from catalogue.as_program import check_as_program
from kit.checks import failure

pytestmark = [
    pytest.mark.as_program,
    pytest.mark.filterwarnings("ignore::gradparity.ParityWarning"),
]

# Pipelines and shards that are plain tensors, which no program can show. Their fixes are too.
REFUSED = (
    "experts_gradients_not_divided",
    "fused_weight_cut_evenly",
    "gathered_logits_taken_for_a_shard",
    "gradient_summed_in_a_contiguous_copy",
    "key_shared_by_the_heads_gets_one_ranks_gradient",
    "labels_smoothed_over_the_local_vocabulary",
    "norm_of_the_local_shards_clips",
    "schedule_rescales_what_was_accumulated_before",
    "tied_weight_not_summed_over_its_stages",
)

# Where the two questions differ: the stage and the cause as a program, or `None` for a pass.
AS_A_PROGRAM = {
    # The value of a program's loss is not judged, only the gradients that follow from it.
    "loss_divided_by_the_world_size_as_well": ("grad", "scaled"),
    "global_token_count_and_ddp_mean_too": ("grad", "scaled"),
    "mean_of_the_ranks_means": ("grad", "depends_on_split"),
    "negatives_of_the_own_rank_only": ("grad", "unknown"),
    # A program declares no tensor axis, and these ranks each run the whole model on equal rows.
    "sum_of_the_softmax_reduced_twice": ("data", "duplicated_data"),
    # Ranks with a part of each row are held to the gradients of one process.
    "positions_start_at_zero_on_every_rank": ("grad", "localized"),
    "labels_shifted_after_the_sequence_is_cut": ("grad", "unknown"),
    # A program has no hooks. What it does to its gradients by hand is a part of its backward.
    "gradient_noise_drawn_on_each_rank": ("grad", "replicas_differ"),
    "each_rank_clips_by_its_own_dtensor_shards": ("grad", "unknown"),
    "gradients_cleared_before_the_step": ("grad", "missing"),
    "step_unscales_a_loss_that_was_never_scaled": ("grad", "scaled"),
    # A program draws its first values, and chooses its precision, by itself.
    "fsdp2_over_ranks_seeded_apart": None,
    "reduced_in_bfloat16_where_fp32_was_meant": None,
    # What is not drawn is held to what one process starts from.
    "every_rank_loads_the_first_shard": ("setup", "first_values"),
    "meta_initialisation_loses_a_constant_buffer": ("setup", "first_values"),
    "frequencies_uninitialised_beyond_rank_zero": ("setup", "first_values"),
}

# An update of a program is a step of its optimizer, which the other rank never reaches.
ENDS_EARLY = "only_rank_zero_steps"

WRAPPERS = {
    entry.name: entry
    for entry in (*ENTRIES, *REPORTED)
    if not entry.name.startswith((*REFUSED, ENDS_EARLY))
    if not {"train", "restart"} & entry.describe().keys()
}
BY_NAME = {entry.name: entry for entry in (*ENTRIES, *REPORTED)}


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_verdict_as_a_program(name):
    entry = WRAPPERS[name]
    stage = "forward" if entry.stage == "loss" else entry.stage
    expected = AS_A_PROGRAM.get(name, (stage, entry.cause) if entry.kind else None)
    if expected is None:
        report = check_as_program(**entry.arguments(), steps=2)
        assert {"grad", "update"} <= {each.stage for each in report.comparisons}
        assert report.sharpness.best < 0.05
        return
    report = failure(check_as_program, **entry.arguments())
    first = report.findings[0]
    assert (first.stage, first.cause) == expected, report
    assert entry.module is None or entry.is_near(report.origin), report


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", REFUSED)
def test_what_no_program_can_show_is_refused(name):
    with pytest.raises(gp.HealthCheckError, match="Use check_parity"):
        check_as_program(**BY_NAME[name].arguments())


@pytest.mark.cpu_only
def test_a_rank_that_never_steps():
    with pytest.raises(gp.WorkerError, match="ended on rank 1"):
        check_as_program(**BY_NAME[ENDS_EARLY].arguments())
