"""The names in a model file. They are part of the format, and independent of Python's names.

To rename a Python field, write `stored_name:python_name`. To add one, give it a default.
"""

from typing import NamedTuple

from dclmdb_ext.data.catalogue import Catalogue, Column
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.events import Event
from dclmdb_ext.data.history import UserHistory
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.data.ratings import Scale
from dclmdb_ext.data.segments import SegmentColumn
from dclmdb_ext.data.vocabulary import Vocabulary
from dclmdb_ext.features.activity import ActivityFeatures
from dclmdb_ext.features.cold_items import FeatureImputer
from dclmdb_ext.features.embedding import EmbeddingFeatures
from dclmdb_ext.features.exposure import ExposureFeatures
from dclmdb_ext.features.item_attributes import AttributeFeatures, TermStatistics, VectorFeatures
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.features.item_terms import ItemTerms, VectorProjection
from dclmdb_ext.features.last_items import LastItems
from dclmdb_ext.features.neighbours import ItemNeighbours, NeighbourFeatures
from dclmdb_ext.features.recurrent import RecurrentFeatures
from dclmdb_ext.features.repeats import RepeatFeatures
from dclmdb_ext.features.segments import SegmentCounts, SegmentFeatures
from dclmdb_ext.features.transitions import LastItemFeatures, TransitionTable
from dclmdb_ext.inference.model import Model, TrainingProvenance, UpdateState
from dclmdb_ext.inference.sharding import Sharding
from dclmdb_ext.model.base_scorer import Dial
from dclmdb_ext.model.components import Feature
from dclmdb_ext.model.format_1_encoders import FullSoftmaxFoldIn, NewtonFoldIn
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.model.search_index import SearchIndex
from dclmdb_ext.model.sequences import EventEncoder
from dclmdb_ext.model.user_encoders import GradientFoldIn, SumPoolingEncoder
from dclmdb_ext.ranking.mlp import MLPRanker, MLPWeights
from dclmdb_ext.ranking.next_click import NextClickScorer, SessionAwareScorer
from dclmdb_ext.ranking.two_stage import TwoStageScorer
from dclmdb_ext.retrieval.attention import AttentionScorer
from dclmdb_ext.retrieval.content import ColdStartItemModel, ContentFeatures, ContentProfiles
from dclmdb_ext.retrieval.item_item import ItemItemScorer, RegressionWeights
from dclmdb_ext.retrieval.popularity import PopularityScorer
from dclmdb_ext.retrieval.recurrent import RecurrentScorer
from dclmdb_ext.retrieval.repeats import RepeatScorer
from dclmdb_ext.retrieval.sources import (
    EmbeddingRetriever,
    NeighbourRetriever,
    RepeatRetriever,
    TrendRetriever,
)
from dclmdb_ext.retrieval.text_model import TextModel
from dclmdb_ext.retrieval.transitions import TransitionRetriever, TransitionScorer


class StoredType(NamedTuple):
    kind: str
    cls: type
    fields: dict[str, str]  # maps each stored name to its attribute


def _declare_type(kind: str, cls: type, names: str) -> StoredType:
    pairs = (name.partition(":") for name in names.split())
    return StoredType(kind, cls, {stored: attribute or stored for stored, _, attribute in pairs})


_TWO_STAGE_FIELDS = (
    "base statistics retrievers feature_sets ranker trend_index popularity_correction is_debiased"
)
STORED_TYPES = [
    _declare_type(
        "model",
        Model,
        "scorer dial history user_ids item_ids settings provenance event_log preprocessing"
        " parameters catalogue user_attributes cold_start update_state event_offsets"
        " rules retired_item_ids search_indexes sharding",
    ),
    _declare_type(
        "sharding", Sharding, "count index generation event_offsets has_stale_statistics"
    ),
    _declare_type(
        "provenance",
        TrainingProvenance,
        "sources settings fingerprint has_test tested_part tested_scorer tested_shape"
        " validation_metrics trains_on_validation split_format",
    ),
    _declare_type(
        "update_state",
        UpdateState,
        "fitted_row_count added_row_count update_count batch_digests salt deleted_user_hashes"
        " pending_change_count",
    ),
    _declare_type("dial", Dial, "gamma offset"),
    _declare_type(
        "search_index",
        SearchIndex,
        "name vectors centroids assignments scan_share similarity_scan_share distant_scan_share"
        " filter_factor similarity_filter_factor",
    ),
    # Data
    _declare_type("history", UserHistory, "positives excluded_items"),
    _declare_type("interactions", InteractionMatrix, "indptr items weights times"),
    _declare_type(
        "event_log",
        EventLog,
        "indptr items events amounts times positions contexts propensities orders",
    ),
    _declare_type(
        "preprocessing",
        PreprocessingConfig,
        "settings feedback scale threshold events placeholder_users placeholder_items contexts",
    ),
    _declare_type("event", Event, "name role weight"),
    _declare_type("rating_scale", Scale, "top min_value max_value"),
    _declare_type("catalogue", Catalogue, "ids columns vectors"),
    _declare_type("column", Column, "values codes"),
    # Scorers
    _declare_type("embedding_scorer", Scorer, "users items prior popularity user_encoder"),
    _declare_type("popularity_scorer", PopularityScorer, "prior popularity half_life"),
    _declare_type("item_item_scorer", ItemItemScorer, "similarities popularity"),
    _declare_type("regression_weights", RegressionWeights, "weights l2"),
    _declare_type("two_stage_scorer", TwoStageScorer, _TWO_STAGE_FIELDS),
    _declare_type("next_click_scorer", NextClickScorer, _TWO_STAGE_FIELDS),
    _declare_type("session_aware_scorer", SessionAwareScorer, f"{_TWO_STAGE_FIELDS} next_click"),
    _declare_type(
        "repeat_scorer", RepeatScorer, "earlier_occurrences popularity half_life reference_time"
    ),
    _declare_type("transition_scorer", TransitionScorer, "transitions last_items popularity decay"),
    # Sequence models
    _declare_type(
        "recurrent_scorer",
        RecurrentScorer,
        "users items prior popularity user_encoder event_encoder max_length parameters layer_sizes"
        " temperature states last_times",
    ),
    _declare_type(
        "attention_scorer",
        AttentionScorer,
        "users items prior popularity user_encoder event_encoder max_length weights",
    ),
    _declare_type("event_encoder", EventEncoder, "gap_bounds type_rows"),
    # User encoders
    _declare_type(
        "gradient_fold_in", GradientFoldIn, "table offsets norms history_penalty pool_size"
    ),
    _declare_type("sum_pooling", SumPoolingEncoder, "table history_penalty norm"),
    _declare_type("full_softmax_fold_in", FullSoftmaxFoldIn, "temperature prior"),
    _declare_type("newton_fold_in", NewtonFoldIn, "margin min_pool_size l2 seed popularity"),
    # Retrievers
    _declare_type("embedding_retriever", EmbeddingRetriever, "scorer statistics popularity_weight"),
    _declare_type("neighbour_retriever", NeighbourRetriever, "neighbours statistics"),
    _declare_type("repeat_retriever", RepeatRetriever, "statistics"),
    _declare_type("trend_retriever", TrendRetriever, "statistics trend_index"),
    _declare_type("transition_retriever", TransitionRetriever, "transitions last_items"),
    # Features and rankers
    _declare_type("recurrent_features", RecurrentFeatures, "scorer statistics last_items"),
    _declare_type("last_items", LastItems, "items"),
    _declare_type(
        "transition_table", TransitionTable, "targets weights window max_count max_length"
    ),
    _declare_type(
        "last_item_features", LastItemFeatures, "last_items transitions neighbours embeddings"
    ),
    _declare_type("feature", Feature, "name group initial_weight"),
    _declare_type(
        "item_statistics", ItemStatistics, "table half_lives reference_time has_repeats age_limit"
    ),
    _declare_type(
        "item_neighbours", ItemNeighbours, "targets weights max_count damping divisor mean_row_sum"
    ),
    _declare_type("embedding_features", EmbeddingFeatures, "scorer statistics"),
    _declare_type("neighbour_features", NeighbourFeatures, "neighbours statistics"),
    _declare_type("activity_features", ActivityFeatures, "statistics"),
    _declare_type("repeat_features", RepeatFeatures, "statistics earlier_occurrences"),
    _declare_type("mlp_ranker", MLPRanker, "feature_names weights feature_means"),
    _declare_type(
        "mlp_weights", MLPWeights, "linear_weight hidden_weight hidden_bias output_weight"
    ),
    # Attributes, context and exposure
    _declare_type(
        "item_terms", ItemTerms, "names matrix term_attributes quantiles is_numeric vocabularies"
    ),
    _declare_type("vocabulary", Vocabulary, "terms weights has_words numbers quantiles is_binned"),
    _declare_type(
        "term_statistics",
        TermStatistics,
        "rates trends counts demands total_demand top_items top_shares",
    ),
    _declare_type(
        "attribute_features",
        AttributeFeatures,
        "terms statistics base_rates trends link_targets link_weights term_statistics",
    ),
    _declare_type("vector_features", VectorFeatures, "vectors projection"),
    _declare_type("vector_projection", VectorProjection, "mean components"),
    _declare_type(
        "exposure_features", ExposureFeatures, "terms item_table user_table shown base_rates"
    ),
    _declare_type(
        "segment_column",
        SegmentColumn,
        "name source edges is_boolean is_persistent smoothing weight",
    ),
    _declare_type("segment_counts", SegmentCounts, "counts totals shares"),
    _declare_type(
        "segment_features",
        SegmentFeatures,
        "column values user_segments counts top_items statistics",
    ),
    # Cold-start items
    _declare_type("content_profiles", ContentProfiles, "terms base_rates vectors vector_content"),
    _declare_type(
        "feature_imputer",
        FeatureImputer,
        "reference_items typical_weights intercepts content_slopes neighbour_slopes",
    ),
    _declare_type(
        "cold_start",
        ColdStartItemModel,
        "items content weights intercept typical_popularity crowding_penalty learnt_shares"
        " dislike_penalties profiles imputer text_model",
    ),
    _declare_type(
        "text_model",
        TextModel,
        "vocabularies terms coefficients intercept postings items term_rates",
    ),
    _declare_type("content_features", ContentFeatures, "vectors log_popularity neighbours cosines"),
]
