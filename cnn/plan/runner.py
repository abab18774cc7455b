from cnn.plan.cache import PlanCache

__all__ = ["PlanCache"]
