"""Flags, variables and the machine in; one frozen plan out. Nothing here changes anything."""

from rendezvous.agent.plan.launch import LaunchPlan, plan_launch

__all__ = ["LaunchPlan", "plan_launch"]
