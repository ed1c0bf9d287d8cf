"""Real coding agents, run inside a task's sandbox. `base.Harness` describes one."""
