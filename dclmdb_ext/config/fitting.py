"""Settings shared by all methods, and by all methods that train embeddings."""

from dclmdb_ext.config.declare import SettingGroup, setting

MAX_DIM, MAX_DIAL = 2048, 1000
DATA_DEPENDENT_DEFAULT = "(default: from the method and the data's size)"


class FitSettings(SettingGroup):
    method: str = setting(
        "auto",
        "a name such as blend, dclmdb, softmax or bpr, or your own as module:Class; auto is blend,"
        " but dclmdb on an intervened split or with a setting that only dclmdb has",
    )
    seed: int = setting(0, "the random seed for the split and training", least=0, most=2**63 - 1)
    dial: float | str | None = setting(
        None,
        "gamma in score - gamma * log(popularity + c), or auto to choose it on validation"
        " (default: auto, but 0 for the paper's methods on an intervened split)",
        choices=("auto",),
        least=-MAX_DIAL,
        most=MAX_DIAL,
    )
    goal: str | None = setting(
        None,
        "the validation objective: logged or balanced recall; both; cheap, the highest dial that"
        " costs under 1% of NDCG; or safe, which stays near the popularity ranking unless a dial is"
        " significantly better (default: cheap for blend, safe for als, ease and itemknn, else"
        " both; logged if intervened)",
        choices=("both", "logged", "balanced", "cheap", "safe"),
    )
    refit: bool | None = setting(
        None,
        "retrain with the held-out data for the saved model, except a test set that you supplied"
        " (default: on, except on an intervened split)",
    )
    validation_users: int = setting(32768, "the number of users sampled for validation", least=1)


class EpochSettings(FitSettings):
    """Epoch settings. The method's `defaults` resolves each None default before training."""

    epochs: int = setting(None, f"the number of epochs {DATA_DEPENDENT_DEFAULT}", least=1)
    lr: float = setting(None, f"the peak learning rate {DATA_DEPENDENT_DEFAULT}", least=0)
    validate_every: int = setting(
        None,
        "epochs between validations (default: a tenth of the epochs; all for softmax and"
        " the sequence models)",
        least=1,
    )
    patience: int = setting(5, "stop after this many validations without improvement", least=1)


class TrainingSettings(EpochSettings):
    """Settings of the methods that train embedding tables through a backbone."""

    backbone: str = setting("mf", "mf, lightgcn, or history with softmax")
    dim: int = setting(128, "the embedding dimension", least=1, most=MAX_DIM)
    batch_size: int = setting(
        None, f"pairs per step, or users for softmax {DATA_DEPENDENT_DEFAULT}", least=1, most=2**22
    )
    l2: float = setting(
        None, f"L2 regularisation of a batch's embeddings {DATA_DEPENDENT_DEFAULT}", least=0
    )
    init_std: float = setting(
        None, f"the standard deviation of the initial embeddings {DATA_DEPENDENT_DEFAULT}", least=0
    )


class PairwiseSettings(TrainingSettings):
    """Settings of the methods that train on (user, positive, negatives) examples."""

    negatives: int = setting(4, "the number of negatives per positive", least=1, most=255)
