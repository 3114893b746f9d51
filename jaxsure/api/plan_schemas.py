"""The stored names of the training settings in a checkpoint's plan."""

from jaxsure import losses
from jaxsure.io.schemas import SCHEMAS, Schema
from jaxsure.losses.stein import SmoothedSURE

RECIPE_SCHEMA = Schema(
    "Recipe",
    "network",
    "estimator",
    "optimizer",
    "learning_rate",
    "batch_size",
    "patch_size",
    "precision",
    "allow_jvp_on_kinks",
    "validations",
)
# The plan stores the resolved loss, not `LDAMP.loss`.
LDAMP_SCHEMA = Schema("LDAMP", "layers", "shared", "end_to_end", "images_per_step")
PLAN_SCHEMAS: dict[type, Schema] = SCHEMAS | {
    losses.SURE: Schema("SURE"),
    SmoothedSURE: Schema("SmoothedSURE", "alpha"),
    losses.GSURE: Schema("GSURE"),
    losses.MSE: Schema("MSE"),
    losses.DIP: Schema("DIP"),
    losses.UNSURE: Schema("UNSURE", "rate"),
    losses.R2R: Schema("R2R", "alpha"),
    losses.Splitting: Schema("Splitting", "share"),
    losses.Equivariant: Schema("Equivariant", "most_shrinking"),
}
