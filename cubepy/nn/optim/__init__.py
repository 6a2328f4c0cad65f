"""Optimizers, their schedules, and what is done to gradients before a step."""

import typing as _typing

from cubepy.exports import reexported_names as _reexported_names
from cubepy.nn.optim import lr_scheduler as lr_scheduler
from cubepy.nn.optim.adagrad import Adagrad as Adagrad
from cubepy.nn.optim.adam import Adam as Adam
from cubepy.nn.optim.adam import AdamW as AdamW
from cubepy.nn.optim.gradients import add_grads as add_grads
from cubepy.nn.optim.gradients import clip_grad_norm as clip_grad_norm
from cubepy.nn.optim.gradients import clip_grad_value as clip_grad_value
from cubepy.nn.optim.gradients import grad_norm as grad_norm
from cubepy.nn.optim.muon import Muon as Muon
from cubepy.nn.optim.optimizer import Optimizer as Optimizer
from cubepy.nn.optim.rmsprop import RMSprop as RMSprop
from cubepy.nn.optim.scaler import GradScaler as GradScaler
from cubepy.nn.optim.sgd import SGD as SGD

if not _typing.TYPE_CHECKING:
    __all__ = [*_reexported_names(globals()), "lr_scheduler"]
