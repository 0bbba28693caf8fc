import copy
import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

from support import SHAPE, loss_of, same_bits, small_model, tokens
from trainsdc.config.schema import ModelConfig, TrainConfig
from trainsdc.data.batches import Batches
from trainsdc.injectors.modules.sites import PHASES, Site
from trainsdc.injectors.modules.taps import Taps
from trainsdc.models.building import WithoutRandomWeights, build_model, random_model
from trainsdc.models.optimizer import learning_rate
from trainsdc.models.precision import arithmetic
from trainsdc.models.shapes import ModelShapes
from trainsdc.training.trainer import Trainer, summation_order

CONFIG = TrainConfig(checkpoint_step=0, steps=6, microbatches=2, batch_size=2, seq_len=8, warmup_steps=2, clip=0.5)
TOKENS = np.random.default_rng(0).integers(40, size=4000)


def trainer_for(model, replica=0, **settings):
    config = replace(CONFIG, **settings)
    return Trainer(model, Batches(TOKENS, TOKENS, config), config, replica)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_clean_run_is_a_plain_pytorch_loop(precision):
    ours = trainer_for(small_model(), precision=precision)
    model = copy.deepcopy(ours.model)
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    low = torch.float16 if precision == "fp16" else torch.bfloat16
    for step in range(6):
        losses, gradients = np.zeros((4, 2)), []
        for rank in summation_order(0, step, 4):
            model.zero_grad()
            for index in range(2):
                batch = ours.batches.microbatch(step, rank, index)
                with torch.autocast("cpu", low, enabled=precision != "fp32"):
                    logits = model(batch[:, :-1]).logits
                loss = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())
                scaler.scale(loss / 8).backward()
                losses[rank, index] = loss.item()
            gradients.append([p.grad for p in parameters])
        for parameter, (a, b, c, d) in zip(parameters, zip(*gradients, strict=True), strict=True):
            parameter.grad = a + b + c + d
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        for group in optimizer.param_groups:
            cosine = (1 + math.cos(math.pi * (step - 2) / 4)) / 2
            group["lr"] = 3e-3 * ((step + 1) / 2 if step < 2 else 0.1 + 0.9 * cosine)
        scaler.step(optimizer)
        scaler.update()

        report = ours.step()
        assert (report.outcome.loss, report.grad_norm) == (losses.mean(), norm.item())
        assert report.outcome.rank_losses == losses.mean(axis=1).tolist()
    assert same_bits(ours.parameters, parameters)


def test_the_cosine_is_that_of_transformers():
    config = TrainConfig()
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    [theirs] = get_cosine_with_min_lr_schedule_with_warmup(optimizer, 30, 400, min_lr_rate=0.1).lr_lambdas
    for step in range(30, 400):
        assert learning_rate(config, step) == pytest.approx(config.lr * theirs(step))
    assert learning_rate(config, 400) == learning_rate(config, 900) == pytest.approx(config.lr / 10)


def test_replicas_differ_only_by_rounding_even_with_dropout():
    runs = [trainer_for(small_model(attention_dropout=0.3), replica, precision="fp32") for replica in (0, 0, 1)]
    first = [trainer.step().outcome.loss for trainer in runs]
    for trainer in runs:
        trainer.step()
    assert first[0] == first[1] == first[2] != trainer_for(small_model(), precision="fp32").step().outcome.loss
    assert same_bits(runs[0].parameters, runs[1].parameters)
    assert not same_bits(runs[0].parameters, runs[2].parameters)
    torch.testing.assert_close(runs[0].parameters, runs[2].parameters, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("attention", ["eager", "fused"])
def test_emulation_and_the_survey_agree_with_autocast(family, attention):
    config = ModelConfig(family=family, config=SHAPE, attention=attention)
    model, seen = build_model(config, CONFIG, pretrained=False), {}
    taps = Taps(model)
    sites = [Site(1, module, phase) for module in taps.modules for phase in PHASES]
    for precision in ("bf16", "bf16_emulated"):
        with ExitStack() as stack:
            for site in sites:
                stack.enter_context(taps.read(site, partial(seen.__setitem__, (precision, site))))
            with arithmetic(precision, "cpu"):
                loss = loss_of(model, tokens())
            loss.backward()
    shapes = ModelShapes(config, CONFIG)
    for site in sites:
        real, emulated, predicted = seen["bf16", site], seen["bf16_emulated", site], shapes.tensor(site)
        assert real.dtype == emulated.dtype == predicted.dtype and real.shape == predicted.shape, site
        assert (real - emulated).float().norm() < 0.02 * real.float().norm(), site


@pytest.mark.parametrize("precision", ["bf16", "bf16_emulated"])
def test_activation_checkpointing_changes_no_bit(precision):
    model, trained = ModelConfig(family="llama", config=SHAPE | {"attention_dropout": 0.2}), []
    for flag in (False, True):
        config = replace(CONFIG, precision=precision, activation_checkpointing=flag)
        trainer = Trainer(build_model(model, config, pretrained=False), Batches(TOKENS, TOKENS, config), config)
        assert Taps(trainer.model).checkpointing == flag
        trainer.step()
        trained.append(trainer.parameters)
    assert same_bits(*trained)


@pytest.mark.parametrize(
    ("precision", "policy", "skipped"),
    [("fp32", "skip", True), ("fp32", "propagate", False), ("fp16", "propagate", True)],
)
def test_a_non_finite_gradient(precision, policy, skipped):
    trainer = trainer_for(small_model(), precision=precision, on_nonfinite=policy)
    before = [p.detach().clone() for p in trainer.parameters]
    trainer.parameters[1].register_hook(lambda gradient: gradient * math.nan)
    assert trainer.step().skipped == skipped == same_bits(before, trainer.parameters)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["fault.bit_pool=[14]"], None),
        (["fault.bit_pool=[30]"], "does not fit bfloat16"),
        (["fault.bit_pool=[30]", "train.device=cuda"], None),
        (["fault.bit_pool=exponent", "train.device=cuda"], None),
        (["fault.bit_pool=[14]", "train.device=cuda"], "stay in float32: mlp_act. There"),
        (["fault.bit_pool=[14]", "fault.module=random"], "stay in float32: input_norm, "),
    ],
)
def test_bit_positions_are_held_against_the_type_on_the_runs_device(cli, store, small, settings, expected):
    fault = ["model=tiny_nanochat", "train.precision=bf16", "fault.module=mlp_act", "fault.bits=1"]
    said = cli("run", "--dry-run", *small, *fault, *settings, f"store={store}").err
    assert expected in said if expected else "float" not in said and "error" not in said


def test_a_model_built_without_random_weights_has_its_buffers_and_draws_nothing():
    config = ModelConfig(family="llama", config={"num_hidden_layers": 1, "hidden_size": 64, "vocab_size": 256})
    usual, state = random_model(config), torch.get_rng_state()
    with WithoutRandomWeights():
        blank = random_model(config)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(dict(blank.named_buffers()), dict(usual.named_buffers()), rtol=0, atol=0)
