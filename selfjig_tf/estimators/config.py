"""Every tuned value of the default method. `python -m benchmarks.tune` refits them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GraphConfig:
    # Feature transform. An earlier block's weight is max_block_weight * alignment ** alignment_exponent.
    max_block_weight: float = 18.0
    alignment_exponent: float = 5.0
    alignment_prior_count: float = 20.0  # with this many images, the weights are halfway from equal on a log scale
    centering_fraction: float = 0.5  # subtracting the whole mean would erase a class that dominates the pool

    # Class names. Their weight is a logistic function of their agreement with the labeled and pool images, times
    # the variance of the zero-shot cosines as a fraction of name_full_deviation squared.
    name_slope: float = 4.0
    name_midpoint: float = 0.5
    name_full_deviation: float = 0.014
    name_pool_fraction: float = 0.5  # of a class's weight, against its labeled images
    name_logit_scale: float = 3.0
    name_head_scale: float = 0.3

    # Neighbor graph. An edge's weight is cosine ** similarity_exponent * exp(-rank / rank_scale).
    duplicate_similarity: float = 0.88  # centered cosine above which two images are frames of one scene
    neighbor_count: int = 15
    similarity_exponent: float = 8.0
    rank_scale: float = 8.0
    mutual_edge_weight: float = 4.0
    propagation_alpha: float = 0.85
    propagation_floor: float = 0.002  # added to the propagated scores before their logarithm

    # Pool uniformity: a logistic function of the class entropy and of the pool's spread.
    entropy_slope: float = 21.0
    entropy_midpoint: float = 0.8
    spread_slope: float = 6.4
    # Class prior, from how often pool images have a class's labeled images as neighbors.
    presence_weight: float = 7.0
    presence_smoothing: float = 2.4

    # Refinement of the label distributions by a leave-one-out ridge head.
    refinement_rounds: int = 2
    refinement_penalty: float = 0.002
    refinement_confidence_exponent: float = 8.0
    propagation_weight: float = 0.45
    ridge_weight: float = 5.5
    min_ridge_score: float = 0.8  # ridge scores shrink with noise and class count, and are scaled up to this mean

    # Final head. A pool image has a sample weight of at most 1.
    labeled_weight: float = 10.0
    ridge_penalty: float = 0.007  # divided by the mean number of shots
    # Times the squared leave-one-out error of the class means, where that is below the ridge head's by the offset.
    overlap_penalty: float = 1.0
    overlap_slope: float = 60.0
    overlap_offset: float = 0.033
    ambiguity_prototype_weight: float = 10.0  # times the squared mean uncertainty of the pseudo-labels
    prototype_weight: float = 0.85
    class_size_correction: float = 0.17
    overlap_correction_exponent: float = 2.0

    # Calibration, from how often the head disagrees with the nearest labeled mean and with neighbors.
    logit_scale: float = 4.34
    disagreement_temperature: float = 3.15
    impurity_temperature: float = 1.64
    pool_sharpening: float = 0.39

    # Familiarity: the similarity to the nearest references, each with an offset.
    familiarity_neighbor_count: int = 3
    min_typicality: float = 0.35  # of its class's mean similarity to the class mean; below it, no reference
    density_offset: float = 0.5
    atypicality_offset: float = 0.75

    # Outliers. Distances are in units of the references' spread, from their 90th percentile.
    outlier_max_fraction: float = 0.12  # the largest fraction of the pool that one outlier group can have
    outlier_connectivity_weight: float = 0.63
    outlier_group_thresholds: tuple[tuple[float, float], ...] = ((1.5, 0.4), (0.8, 1.3))  # (isolation, distance)
    outlier_distance: float = 1.4
    outlier_certain_distance: float = 2.8
    outlier_neighbor_count: int = 8
    outlier_spread_prior: float = 1.5
    outlier_distance_slope: float = 5.0
    outlier_ratio_slope: float = 15.0


DEFAULT_CONFIG = GraphConfig()
