"""Declares the compiled kernels as `torch.ops.dclmdb_native`, and loads their libraries."""

from pathlib import Path

import torch

from dclmdb_ext.runtime.libraries import find_library
from dclmdb_ext.runtime.threads import run_in_new_thread

LOSS_ROWS_SCHEMA = "Tensor w, Tensor z_pos, Tensor z_neg, Tensor? u, Tensor? i_pos"
LOSS_SCALARS_SCHEMA = "float alpha, float beta, float margin, float triplet_sign"
_SCHEMAS = [
    f"fused_loss({LOSS_ROWS_SCHEMA}, Tensor? weight, {LOSS_SCALARS_SCHEMA}, int reduction,"
    " bool with_gradients) -> Tensor[]",
    f"fused_loss_backward({LOSS_ROWS_SCHEMA}, Tensor score_gradients, Tensor loss_gradient,"
    " int reduction) -> Tensor[]",
    "propagate_layer(Tensor h, Tensor x, Tensor indptr, Tensor indices, Tensor values,"
    " float scale) -> Tensor",
    "linear_scan(Tensor decay, Tensor x, Tensor is_start, bool is_transposed, Tensor? states)"
    " -> (Tensor, Tensor)",
    "pnsm_sample(Tensor users, Tensor positives, Tensor indptr, Tensor seen_ranks,"
    " Tensor item_at_rank, Tensor pool_bounds, Tensor stream, int n, int pool, int seed,"
    " int first_example) -> (Tensor, Tensor)",
    "topk_select(Tensor(a!) scores, Tensor bias, Tensor indptr, Tensor seen,"
    " Tensor(b!) best_scores, Tensor(c!) best_items) -> ()",
    "softmax_rows(Tensor(a!) logits, Tensor offsets, Tensor weights, Tensor(b!) log_sums) -> ()",
    "log_partition(Tensor w, Tensor z, Tensor offsets, Tensor weights, bool allow_bfloat16,"
    " bool with_gradients) -> (Tensor, Tensor, Tensor)",
    "softmax_terms(Tensor w, Tensor z, Tensor? offsets, Tensor weights, bool allow_bfloat16,"
    " bool with_gradients, Tensor targets, float temperature) -> (Tensor, Tensor, Tensor)",
    "softmax_step(Tensor(a!) w, Tensor(b!) w_buffer, bool update_users, Tensor(c!) z,"
    " Tensor(d!) z_buffer, bool update_items, Tensor indptr, Tensor positives, Tensor? weights,"
    " Tensor offsets, Tensor users, int n_positives, Tensor candidates,"
    " Tensor candidate_offsets, float temperature, bool allow_bfloat16, float lr, float l2)"
    " -> Tensor",
    "shuffle(Tensor(a!) out, int n, int first, int key) -> ()",
    "row_update(Tensor(a!) values, Tensor(b!) buffer, bool update, Tensor rows, Tensor gradients,"
    " float lr, float l2) -> ()",
    "pairwise_steps(Tensor(a!) w, Tensor(b!) w_buffer, Tensor(c!) z, Tensor(d!) z_buffer,"
    " Tensor(e!)? u, Tensor(f!)? u_buffer, Tensor(g!)? i, Tensor(h!)? i_buffer,"
    " bool update_users, bool update_items,"
    " Tensor users, Tensor positives, Tensor negatives, Tensor? weights, int batch_size,"
    f" {LOSS_SCALARS_SCHEMA}, float first_lr, float lr_change, float l2) -> Tensor",
]
_CPU_SCHEMAS = [
    "recurrent_step(Tensor item_table, Tensor parameters, Tensor layers, Tensor items,"
    " Tensor offsets, Tensor contexts, Tensor is_start, Tensor weights, Tensor masks,"
    " Tensor? noise, int context_count, int window, int dropout_threshold, float temperature,"
    " bool allow_bfloat16, Tensor(a!) loss, Tensor(b!) parameter_gradient,"
    " Tensor(c!) item_gradients) -> ()",
    "topk_screened(Tensor users, Tensor items, Tensor biases, Tensor indptr, Tensor seen,"
    " Tensor(a!) best_scores, Tensor(b!) best_items) -> ()",
    "slot_scores(Tensor table, Tensor items, Tensor users, int parts) -> Tensor",
    "slot_update(Tensor(a!) values, Tensor(b!) buffer, bool update, Tensor items, Tensor users,"
    " Tensor score_gradients, Tensor? positive_gradient, float lr, float l2) -> ()",
]
_CUDA_SCHEMAS = [
    "topk_rescored(Tensor(a!) scores, Tensor bias, Tensor indptr, Tensor seen,"
    " Tensor(b!) best_scores, Tensor(c!) best_items, Tensor users, Tensor items, Tensor scales,"
    " float error_bound) -> ()",
    "propagate_layer_bfloat16(Tensor h, Tensor x, Tensor indptr, Tensor indices, Tensor values,"
    " float scale, Tensor(a!) out) -> ()",
]

CPU_ONLY_KERNELS = {schema.partition("(")[0] for schema in _CPU_SCHEMAS}

_library = torch.library.Library("dclmdb_native", "DEF")
for _schema in _SCHEMAS + _CPU_SCHEMAS + _CUDA_SCHEMAS:
    _library.define(_schema)
kernels = torch.ops.dclmdb_native


def _load_libraries() -> tuple[dict[str, Path], dict[str, str]]:
    """Returns the loaded library of each device type, and the errors of the others."""
    library_names = {
        "cpu": [f"cpu_{torch.backends.cpu.get_cpu_capability().lower()}", "cpu_default"]
    }
    loaded, reasons = (
        {},
        {"cuda": f"they were not built, because torch {torch.__version__} has no CUDA"},
    )
    for device_type, names in (
        library_names | ({"cuda": ["cuda"]} if torch.version.cuda else {})
    ).items():
        try:
            torch.ops.load_library(str(path := find_library(*names)))
            loaded[device_type] = path
        except OSError as error:
            reasons[device_type] = str(error.__cause__ or error)
    return loaded, reasons


libraries, load_errors = _load_libraries()
_unavailable_reasons: dict[torch.device, str | None] = {}


def get_unavailable_reason(device: torch.device) -> str | None:
    """Returns why the compiled kernels cannot run on `device`, or None if they can."""
    try:
        return _unavailable_reasons[device]
    except KeyError:
        pass
    if device.type == "cuda" and "cuda" in libraries and torch.cuda.is_current_stream_capturing():
        return None  # the probe allocates on another stream, which would abort the capture
    return _unavailable_reasons.setdefault(device, _find_unavailable_reason(device))


def _find_unavailable_reason(device: torch.device) -> str | None:
    if device.type not in libraries:
        return load_errors.get(device.type, "they exist only for cpu and cuda devices")
    if device.type == "cpu":
        return None
    try:  # a new thread is not affected by the caller's tracing or dispatch modes
        run_in_new_thread(_launch_probe, device)
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise
        return f"they cannot run on {device}: {str(error).splitlines()[0]}"
    return None


def _launch_probe(device: torch.device) -> None:
    """Runs one training step on one example.

    The library loads even if the driver or the GPU is too old, or has no cooperative launch. This
    kernel fails to launch in each of those cases.
    """
    tables = [torch.zeros(1, 4, dtype=torch.float32, device=device) for _ in range(4)]
    index = torch.zeros(1, dtype=torch.int64, device=device)
    scalars = "alpha beta margin triplet_sign first_lr lr_change l2".split()
    kernels.pairwise_steps.default(
        *tables,
        **dict.fromkeys(["u", "u_buffer", "i", "i_buffer", "weights"]),
        **dict.fromkeys(scalars, 0.0),
        update_users=False,
        update_items=False,
        users=index,
        positives=index,
        negatives=index[:, None],
        batch_size=1,
    )
