"""Assemble the groups of a `Leaderboard` from the rankings of a study."""

from jsnorm.analysis.leaderboard import Ranking, rank_methods
from jsnorm.analysis.study import Study, are_images_stated
from jsnorm.reporting.summaries import build_method_summaries, build_protocol
from jsnorm.schemas.comparisons import LeaderboardEntry, LeaderboardGroup, Metric


def build_leaderboard_groups(study: Study, metric: Metric, limit: int) -> list[LeaderboardGroup]:
    """Return the groups, the largest first, with at most `limit` methods in each."""
    return [_build_group(study, ranking, metric, limit) for ranking in rank_methods(study, metric)]


def _build_group(study: Study, ranking: Ranking, metric: Metric, limit: int) -> LeaderboardGroup:
    matrix = ranking.score_matrix
    summaries = build_method_summaries(matrix, metric, ranking.seed_scores, ranking.estimates)
    return LeaderboardGroup(
        protocol=build_protocol(study, matrix),
        images_stated=are_images_stated(matrix.cells[: matrix.selected_count]),
        total=len(summaries),
        methods=[
            LeaderboardEntry(
                **dict(summaries[index]),
                rank=rank,
                partial=any(run.status != "failed" for run in summaries[index].missing),
            )
            for rank, index in zip(ranking.ranks[:limit], ranking.order, strict=False)
        ],
    )
