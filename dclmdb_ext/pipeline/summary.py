"""Summarises a run's metrics in sentences."""

from typing import Any


def summarize_metrics(metrics: dict[str, Any]) -> list[str]:
    """Return the comparison with each baseline, the coverage, and the dial's trade-off."""
    gains = metrics["gains"]
    if (part := next((part for part in ("test", "validation") if part in gains), None)) is None:
        return ["No data was held out, so nothing is known of how good these lists are."]
    lines = [
        _describe_gain(name, gain, part)
        for name, gain in gains[part].items()
        if name != metrics["method"]
    ]
    coverage, baseline_coverage = (
        metrics[part]["coverage@20"],
        gains[part]["popular"]["baseline_coverage"],
    )
    lines.append(
        f"Its top 20s show {coverage:.1%} of the catalogue, where the popular list shows "
        f"{baseline_coverage:.1%}."
    )
    lines += _describe_dial_tradeoff(metrics.get("dial_curve", []), metrics["dial"])
    if part == "test":
        lines += [
            _describe_gain(name, gain, "validation")
            for name, gain in find_validation_losses(metrics).items()
        ]
    return lines


def find_validation_losses(metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Return the (negative) gains over the baselines that outperform the model on validation."""
    return {
        name: gain
        for name, gain in metrics["gains"].get("validation", {}).items()
        if gain["value"] < 0
    }


def _describe_gain(baseline: str, gain: dict[str, float], part: str) -> str:
    if gain["low"] > 0 or gain["high"] < 0:
        outcome = "beats" if gain["low"] > 0 else "loses to"
    else:
        outcome = "cannot be told from" if gain["value"] >= 0 else "loses, within the noise, to"
    return (
        f"On {'the test part' if part == 'test' else part}, this model {outcome} the {baseline} "
        f"list: NDCG@20 is {gain['model']:.4f} against {gain['baseline']:.4f}, a difference of "
        f"{gain['value']:+.4f} (95% interval {gain['low']:+.4f} to {gain['high']:+.4f}, over "
        f"{gain['users']:,} users)."
    )


def _describe_dial_tradeoff(curve: list[dict[str, float]], dial: float) -> list[str]:
    index = next((index for index, point in enumerate(curve) if point["dial"] == dial), None)
    if index is None or not (curve[index]["ndcg"] and curve[index]["coverage"]):
        return []
    current, higher = curve[index], curve[index + 1]
    ndcg, coverage = (higher[name] / current[name] - 1 for name in ("ndcg", "coverage"))
    return [
        f"Turning the dial from {dial:g} to {higher['dial']:g} would change the number of items "
        f"shown by {coverage:+.0%} and NDCG@20 by {ndcg:+.1%}, on validation."
    ]
