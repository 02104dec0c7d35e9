"""DCLMDB and its two ablations. The loss is alpha * BPR + beta * (L_u + L_i).

L_u and L_i are the user and item triplet losses. Negatives are sampled by `PNSMSampler`.
"""

from typing import Any

import torch
from scipy.sparse import csr_array

from dclmdb_ext.backbones import BACKBONES
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.methods import register, setting
from dclmdb_ext.methods.bpr import BPRWithPNSM, TripletConfig
from dclmdb_ext.ops.fused_loss import TRIPLET_SIGNS


@register
class DCLMDB(BPRWithPNSM["DCLMDB.Settings"]):
    name = "dclmdb"
    has_user_hinge = True
    has_item_hinge = True

    class Settings(BPRWithPNSM.Settings):
        alpha: float = setting(
            None, "the weight on BPR (default: 0.05 on mf, 0.5 on lightgcn)", least=0
        )
        beta: float = setting(0.005, "the weight on the triplet terms", least=0)
        margin: float = setting(0.2, "the triplet terms' margin")
        triplet: str = setting(
            "distance",
            "distance follows the paper's equations, similarity its prose",
            choices=list(TRIPLET_SIGNS),
        )

    def __init__(self, settings: Settings, split: Dataset, device: torch.device) -> None:
        super().__init__(settings, split, device)
        self.loss_scale = settings.alpha
        self.triplet_config = TripletConfig(settings.beta, settings.margin, settings.triplet)

    @classmethod
    def defaults(cls, settings: Settings, train: csr_array) -> dict[str, Any]:
        return super().defaults(settings, train) | {
            "alpha": 0.5 if BACKBONES[settings.backbone].is_graph_based else 0.05
        }


@register
class DCLMDBUser(DCLMDB):
    name = "dclmdb-user"
    has_item_hinge = False


@register
class DCLMDBItem(DCLMDB):
    name = "dclmdb-item"
    has_user_hinge = False
