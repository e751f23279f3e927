"""Joins the planner of drafts to vLLM's model runners."""
