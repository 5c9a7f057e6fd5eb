"""A model behind an OpenAI-compatible endpoint, which is GTR's corrector or play.py's player.

The `openai` client finds it through OPENAI_BASE_URL and OPENAI_API_KEY. The key is never stored or shown.
"""

import time
from typing import Any

from PIL import Image

import cli
from envs import UserError
from envs.task import require
from episodes import png_base64

PATIENCE = 600  # the seconds for which a request waits out a rate limit


def picture_part(image: Image.Image) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png_base64(image)}"}}


def content(parts: list[str | Image.Image]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": part} if isinstance(part, str) else picture_part(part) for part in parts]


class Remote:
    def __init__(self, model: str, temperature: float, timeout: float) -> None:
        self.model, self.options, self.openai = model, {"temperature": temperature}, require("openai", "corrector")
        try:
            self.client = self.openai.OpenAI(timeout=timeout, max_retries=2)
        except self.openai.OpenAIError:
            raise UserError(f"the model {model} needs the environment variable OPENAI_API_KEY") from None

    def complete(self, messages: list[Any], **more: Any) -> Any:
        """Get one chat completion. It waits while the server says that there are too many requests."""
        deadline = time.monotonic() + PATIENCE
        while True:
            options = self.options  # another thread may change it
            try:
                return self.client.chat.completions.create(model=self.model, messages=messages, **options, **more)
            except self.openai.BadRequestError as error:
                if not (options and "temperature" in str(error)):
                    raise
                self.options = {}  # reasoning models take only their default
                cli.say(f"{self.model} refuses a temperature, so it samples at its own")
            except self.openai.RateLimitError as error:
                told = error.response.headers.get("retry-after", "")
                pause = max(1.0, float(told)) if told.replace(".", "", 1).isdecimal() else 5.0
                if error.code == "insufficient_quota" or time.monotonic() + pause > deadline:
                    raise
                time.sleep(pause)

    def failure(self, error: Exception) -> str:
        cause = f"{type(error).__name__}: {error}".replace(self.client.api_key or "\0", "KEY")[:300]
        return f"{self.model} at {self.client.base_url.host} fails: {cause}"
