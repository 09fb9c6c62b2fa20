import runpy

from openevolve.evaluation_result import EvaluationResult


def evaluate(program_path):
    low, middle, high = sorted(runpy.run_path(program_path)["spread"]())
    if not 0 <= low <= middle <= high <= 1:
        return {"combined_score": 0.0, "error": "a point is outside [0, 1]"}
    gap = min(middle - low, high - middle)
    return EvaluationResult({"combined_score": 2 * gap, "gap": gap}, {"middle": str(middle)})
