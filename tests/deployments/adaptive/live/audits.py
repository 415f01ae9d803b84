from cluster.messages import Audit, AuditPlan
from deployments.adaptive.audit.thresholds import THRESHOLDS
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.live.served_model import ServedModel

SERVED = ServedModel("HuggingFaceTB/SmolLM3-3B", has_markers=True)


def made_up_audit(changed_from=0, tokens=1000, saved=300, kind="short"):
    """It exits at every threshold, with another answer at `changed_from` and the looser ones."""
    plan, levels = AuditPlan(SERVED.rule(AdaptiveSettings()), 0.995), len(THRESHOLDS)
    changed = None if changed_from is None else tuple(each <= changed_from for each in THRESHOLDS)
    return Audit(plan, kind, tokens, (tokens - saved,) * levels, (True,) * levels, changed)
