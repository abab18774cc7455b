"""What a model's outputs mean: one class for each kind of job, and the choice among them."""

from cnn.tasks.base import Records, Task
from cnn.tasks.choice import TASKS, choose_task, task_named
from cnn.tasks.survey import Survey

__all__ = ["TASKS", "Records", "Survey", "Task", "choose_task", "task_named"]
