#!/usr/bin/env python3
"""Compare triplet mining strategies by the equal error rate of eigenfaces on held-out people."""

import numpy as np
from harness import print_table_row, run_benchmarks
from inputs import create_dataset, list_lfw_people

from facecli.arrays import l2_normalize
from facecli.embedding.spec import ModelSpec
from facecli.matching.error_rates import compute_equal_error_rate
from facecli.matching.fitting.pca import fit_pca
from facecli.matching.fitting.projections import fit_triplet_projection
from facecli.options import DEFAULT_MARGIN
from facecli.pipeline.session import Session
from facecli.training.dataset import embed_dataset, list_labeled_images
from facecli.types import Observer

FOLD_COUNT = 4
MINING_STRATEGIES = ("random", "hard", "semi-hard")


def compute_error_rates(embeddings, labels, is_training):
    """Yield the held-out equal error rate for PCA alone, then for each mining strategy."""
    pca = fit_pca(embeddings[is_training])
    vectors = l2_normalize((embeddings - pca.mean) @ pca.eigenvectors[: pca.suggested_count].T)
    held_out_labels, pairs = labels[~is_training], np.triu_indices((~is_training).sum(), 1)
    is_mated = (held_out_labels[:, None] == held_out_labels)[pairs]
    projections = (
        fit_triplet_projection(vectors[is_training], labels[is_training], DEFAULT_MARGIN, strategy)
        for strategy in MINING_STRATEGIES
    )
    for projection in (np.eye(vectors.shape[1]), *projections):
        projected_vectors = l2_normalize(vectors[~is_training] @ projection)
        scores = (projected_vectors @ projected_vectors.T)[pairs]
        yield compute_equal_error_rate(scores[is_mated], scores[~is_mated])


def compare_mining_strategies(arguments):
    session, spec = Session(None, None, Observer()), ModelSpec.from_options("eigenfaces", None)
    lfw = create_dataset(
        image
        for paths in list_lfw_people(arguments.lfw)[0]
        if len(paths) > 2
        for image in paths[:6]
    )
    print_table_row("Photos", "PCA alone", *MINING_STRATEGIES)
    for label, directory in (("ORL", arguments.orl), ("LFW", lfw)):
        dataset = embed_dataset(
            list_labeled_images(str(directory), session), session, spec, "center"
        )
        embeddings, fold_indices = l2_normalize(dataset.embeddings), dataset.labels % FOLD_COUNT
        folds = [
            list(compute_error_rates(embeddings, dataset.labels, fold_indices != fold_index))
            for fold_index in range(FOLD_COUNT)
        ]
        print_table_row(label, *(f"{rate:.1%}" for rate in np.mean(folds, axis=0)))


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {"mining": compare_mining_strategies},
        ("orl", "the ORL faces: a directory for each person"),
    )
