"""The columns of the tables."""

import pyarrow as pa

# In the order of a forward pass. A test holds both to the injectors' own lists.
MODULE_ORDER = (
    *("input_norm", "q_proj", "k_proj", "v_proj", "q_norm", "k_norm", "q_rope", "k_rope", "attn_logits"),
    *("attn_weights", "attn_context", "o_proj", "attn_out_norm", "attn_residual", "post_attn_norm", "router"),
    *("expert_gate", "expert_up", "expert_act", "expert_product", "expert_down", "gate_proj", "up_proj", "mlp_act"),
    *("mlp_product", "down_proj", "mlp_out_norm", "block_output"),
)
QK_PATH = ("q_proj", "k_proj", "q_norm", "k_norm", "q_rope", "k_rope")

# The statuses of runs that have a D, and of those that are still owed. A halted run is neither.
MEASURED = ("ok", "diverged")
UNFINISHED = ("failed", "incomplete")

# Result column -> the config key that it reports.
SETTINGS = {
    "model": "model.name",
    "fault": "fault.name",
    "module": "fault.module",
    "layer": "fault.layer",
    "phase": "fault.phase",
    "bits": "fault.bits",
    "bit_pool": "fault.bit_pool",
    "elements": "fault.elements",
    "rate": "fault.rate",
    "rank": "fault.rank",
    "fault_seed": "fault.seed",
    "train_seed": "train.seed",
    "precision": "train.precision",
    "on_nonfinite": "train.on_nonfinite",
    "recovery": "recovery.name",
    "op": "fault.op",
}
K_COLUMN = "protection.exponent_scaling.k"
MEASURES = (
    "d_max",
    "d_final",
    "e_max",
    "e_final",
    "d_max_norm",
    "d_final_norm",
    "d_max_after",
    "ppl",
    "delta_ppl",
    "top1",
    "weight_l2",
    "seconds",
    "replay_seconds",
    "useful_work",
    "goodput",
    *("kl", "kl_norm", "d_tail", "d_tail_norm", "delta_ppl_norm", "top1_norm", "weight_l2_norm"),
    *("e_kl", "e_tail", "e_ppl", "e_top1", "e_weight_l2"),
)
COUNTS = (
    *("events", "nonfinite_steps", "skipped_steps", "lost_updates", "replays", "detected", "masked", "false_alarms"),
    *("incidents", "evictions", "rollbacks", "steps_lost"),
)
RESULT_COLUMNS = (
    "run_id",
    "baseline_id",
    "twin_id",
    *SETTINGS,
    "protection",
    "status",
    *MEASURES,
    *COUNTS,
    "saturated",
    "norm_note",
    "envelope_note",
    "error",
)

STEP_SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "global_step": pa.int64(),
        "loss": pa.float64(),
        "rank_losses": pa.list_(pa.float64()),
        "grad_norm": pa.float64(),
        "lr": pa.float64(),
        "k": pa.int64(),
        "skipped": pa.bool_(),
        "faulty": pa.bool_(),
        "alarmed": pa.bool_(),
        "replays": pa.int64(),
        "replay_seconds": pa.float64(),
        "seconds": pa.float64(),
        "compiled": pa.bool_(),
    }
)
EVENT_SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "rank": pa.int64(),
        "microbatch": pa.int64(),
        "layer": pa.int64(),
        "module": pa.string(),
        "parameter": pa.string(),
        "phase": pa.string(),
        "dtype": pa.string(),
        "shape": pa.list_(pa.int64()),
        "elements": pa.int64(),
        "max_abs_change": pa.float64(),
        "relative_change": pa.float64(),
        "nonfinite_elements": pa.int64(),
        "hits_under_mask": pa.int64(),
        "detected": pa.bool_(),
        "detected_by": pa.string(),
        "located": pa.bool_(),
        "masked": pa.bool_(),
        "masked_later": pa.bool_(),
        "replayed": pa.bool_(),
        "rejected": pa.bool_(),
        "undone": pa.bool_(),
        "device": pa.int64(),
        "indices": pa.list_(pa.int64()),
        "masks": pa.list_(pa.int64()),
        "before": pa.list_(pa.float64()),
        "after": pa.list_(pa.float64()),
        "op": pa.string(),
        "operator": pa.string(),
        "gradient": pa.string(),
    }
)
ALARM_SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "attempt": pa.int64(),
        "protection": pa.string(),
        "reason": pa.string(),
        "response": pa.string(),
        "rank": pa.int64(),
        "microbatch": pa.int64(),
        "layer": pa.int64(),
        "false_alarm": pa.bool_(),
        "undone": pa.bool_(),
    }
)
INCIDENT_SCHEMA = pa.schema(
    {
        "kind": pa.string(),
        "found_by": pa.string(),
        "action": pa.string(),
        "device": pa.int64(),
        "host": pa.string(),
        "rank": pa.int64(),
        "faulty_device": pa.int64(),
        "onset": pa.int64(),
        "step": pa.int64(),
        "resumed": pa.int64(),
        "steps_lost": pa.int64(),
        "clock": pa.int64(),
        "localization_seconds": pa.float64(),
        "failover_seconds": pa.float64(),
        "evidence": pa.string(),
    }
)
ERROR_SCHEMA = pa.schema({"layer": pa.int64(), "module": pa.string(), "r": pa.float64()})
