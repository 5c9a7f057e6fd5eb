"""TRL's GRPO, set up to do the same work as ours, and the task on which the two are compared."""

from typing import Any

from envs.common.task import Observation, Step
from envs.points24 import Points24
from gtr_turbo.config import Config, seed_of
from gtr_turbo.policy import decoder_linears


def reward(reply: str) -> float:
    """It differs between any two replies, and is large, so that the two epsilons under the std do not matter."""
    return float(seed_of(reply) % 1000)


class FirstMove(Points24):
    """One turn of Points24, since TRL's plain trainer plays one turn."""

    max_turns = 1

    def parse(self, reply: str) -> tuple[str, tuple[int, int]]:
        return reply, (0, 0)

    def judge(self, reply: str) -> dict[str, bool]:
        return {}

    def step(self, action: str | None) -> Step:
        return Observation(""), reward(action or ""), True, False, {"success": False}


def trl_trainer(cfg: Config, banned: list[int], out: str) -> Any:
    """Its `delta` is our dual clip. Where it has a choice, it gets the faster one: no checkpointing, no logging."""
    import datasets
    import peft
    import transformers
    import trl

    env = cfg.make_env(train=True)
    seen = [env.reset(seed=seed)[0] for seed in range(cfg.iterations * cfg.episodes // cfg.group_size)]
    prompts = [{"prompt": [{"role": "user", "content": one.text}], "image": one.pictures[0]} for one in seen]
    net = transformers.AutoModelForImageTextToText.from_pretrained(cfg.model)
    language = {*net.get_decoder().parameters(), *net.get_output_embeddings().parameters()}
    for param in net.parameters():
        param.requires_grad_(param in language)
    layers = list(decoder_linears(net))
    lora = (
        peft.LoraConfig(r=cfg.lora_rank, lora_alpha=2 * cfg.lora_rank, target_modules=layers) if cfg.lora_rank else None
    )
    settings = trl.GRPOConfig(
        out, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", save_strategy="no",
        logging_strategy="no", disable_tqdm=True, max_steps=cfg.iterations * cfg.minibatches,
        per_device_train_batch_size=cfg.episodes // cfg.minibatches, steps_per_generation=cfg.minibatches,
        num_generations=cfg.group_size, max_completion_length=cfg.max_new_tokens, temperature=cfg.temperature,
        generation_kwargs={"suppress_tokens": banned}, mask_truncated_completions=True, loss_type="bnpo",
        epsilon=cfg.clip, epsilon_high=cfg.clip_high, delta=cfg.dual_clip, beta=cfg.reference_weight,
        use_bias_correction_kl=False, learning_rate=cfg.lr, max_grad_norm=cfg.grad_clip,
    )  # fmt: skip

    def rewards(completions: list, **_: Any) -> list[float]:
        return [reward(messages[0]["content"]) for messages in completions]

    return trl.GRPOTrainer(net, rewards, settings, datasets.Dataset.from_list(prompts), peft_config=lora)
