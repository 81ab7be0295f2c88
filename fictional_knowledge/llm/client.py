"""Chat requests: saved replies first, then the server, with its faults sorted into wait, adapt and stop."""

import asyncio
import email.utils
import hashlib
import json
import logging
import os
import random
import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from factcurve_core.errors import InputError
from fictional_knowledge.llm.replies import Replies, Reply
from fictional_knowledge.llm.settings import GenerationSettings

RETRIES = 8  # of one request, after a rate limit, a server error or a lost connection
FIRST_DELAY = 1.0  # seconds; doubles each time, unless the server names a delay
MAX_DELAY = 120.0
MIN_REPLY_TOKENS = 64  # a prompt that leaves less room than this is too long

log = logging.getLogger("factcurve")

_QUOTA = re.compile(r"insufficient[_ ](quota|credit|balance|funds)|billing_hard_limit|credit balance", re.I)
_BAD_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|no such) model|not a valid model"
    r"|\bmodel\b\W+\S*\s*(does not exist|(is |was )?not found)",
    re.I,
)
_TOO_LONG = re.compile(r"context[_ ](length|size|window)|prompt is too long", re.I)
_LIMIT_NAME = r"max_(completion_|new_|output_)?tokens"
_LIMIT_TOO_HIGH = re.compile(
    rf"{_LIMIT_NAME}.*(too (large|high|big)|(greater|less) than|at most|exceed|<=|\d > \d|valid range)"
    rf"|context[_ ](length|size|window).*"
    rf"({_LIMIT_NAME}|\d (tokens )?(in|for) the (completion|output)|\d output tokens)"
    r"|too large .* tokens per minute",  # Groq counts the limit on the reply against that rate
    re.I | re.S,
)
_OUT_OF_TOKENS = re.compile(r"(output limit|max[_ ](completion[_ ])?tokens) (was )?reached", re.I)
_FORMATS = ("json_schema", "json_object")


class Stop(Exception):
    """No more requests can be sent now. What is finished stands, and a later run can go on."""


class Client:
    def __init__(self, settings: GenerationSettings, replies: Replies) -> None:
        self.settings, self.replies = settings, replies
        self.sent = 0
        self.used: dict[str, Reply] = {}  # the file may also hold replies to other settings
        self.halted: Exception | None = None
        # What to try for each optional parameter. The first is in use; a rejected one is dropped for good.
        self.choices: dict[str, list[str | None]] = {
            "format": [*_FORMATS, None],
            # The older name comes first: servers that lack the newer one tend to ignore it in silence.
            "limit": ["max_tokens", "max_completion_tokens", None],
            "temperature": ["temperature", None],
            "seed": ["seed", None],
        }
        self.lowered: dict[int, int] = {}  # by a prompt's length, the limit on its reply that the server took
        self._answered = False
        self._alone = asyncio.Lock()
        self._quiet_until = 0.0
        # Some servers take a format and then answer nothing. These are the formats that have given an answer.
        self._working_formats = {_format_of(reply) for reply in replies.all if _is_answer(reply)} | {None}
        self._empty_formats: set[str | None] = set()
        url, self._key = _read_environment()
        # The library appends the path to the whole address, so a query such as Azure's must go separately.
        url, _, query = url.partition("#")[0].partition("?")
        self._query = dict(parse_qsl(query, keep_blank_values=True))
        # The client's own retries would repeat a request on exhausted quota, and pass --max-requests unseen.
        # Its timeout starts again with each byte, so a server that trickles would never reach it.
        self._api = openai.AsyncOpenAI(
            base_url=url.rstrip("/").removesuffix("/chat/completions"),
            default_query=self._query,
            api_key=self._key,
            max_retries=0,
            timeout=None,
        )
        parts = urlsplit(str(self._api.base_url))
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")

    async def close(self) -> None:
        await self._api.close()

    async def ask(self, item: str, prompt: str, fields: Mapping[str, str]) -> Reply:
        """Return the reply to a prompt that asks for a JSON object with these fields and JSON types."""
        settings = self.settings
        request = [settings.model, settings.seed, settings.temperature, item, prompt, dict(fields)]
        key = hashlib.sha256(json.dumps(request).encode()).hexdigest()
        saved = self.replies.by_key.get(key)
        if saved and not self._may_be_cured(saved):
            self.used[key] = saved
            return saved
        try:
            # Until one is answered, requests go singly: a bad key or parameter then costs one request.
            async with self._alone:
                if not self._answered:
                    return await self._send(key, item, prompt, fields)
            return await self._send(key, item, prompt, fields)
        except (Stop, InputError, OSError) as error:
            self.halted = self.halted or error
            raise

    def _may_be_cured(self, reply: Reply) -> bool:
        """Whether a reply failed for a cause that a higher limit or another server setting removes."""
        if reply.end == "cut off":
            return reply.max_tokens < self.settings.max_tokens
        if reply.end == "stop" and not reply.text.strip():
            return _format_of(reply) not in self._working_formats
        return reply.end == "prompt too long"

    async def _send(self, key: str, item: str, prompt: str, fields: Mapping[str, str]) -> Reply:
        failures = 0
        # A longer prompt leaves no more room for its reply than a shorter one did.
        known = (tokens for length, tokens in self.lowered.items() if length <= len(prompt))
        limit = first_limit = min(known, default=self.settings.max_tokens)
        outcome: dict[str, Any] | None
        while True:
            await asyncio.sleep(max(0.0, self._quiet_until - time.monotonic()))
            if self.halted:
                raise Stop(str(self.halted))
            if self.settings.max_requests is not None and self.sent >= self.settings.max_requests:
                raise Stop(f"the limit of {self.settings.max_requests} requests (--max-requests) was reached")
            self.sent += 1
            used = {name: choices[0] for name, choices in self.choices.items()}
            try:
                async with asyncio.timeout(self.settings.timeout):
                    response = await self._api.chat.completions.with_raw_response.create(
                        **self._parameters(used, key, prompt, fields, limit)
                    )
                outcome, reasoned = self._read(response.http_response.text)
                if self._format_silences_the_model(used["format"], outcome, reasoned):
                    self._drop("format", used, f"answers nothing under {used['format']}")
                    continue
                if limit < first_limit:
                    self.lowered[len(prompt)] = limit
                    log.info(f"The server has no room for {first_limit} tokens of reply; asking for {limit}.")
            except openai.APIStatusError as error:
                message = self._redact(f"HTTP {error.status_code}: {_error_text(error.body)}")
                too_high = (
                    error.status_code in (400, 413, 422)
                    and used["limit"]
                    and _LIMIT_TOO_HIGH.search(message)
                    and not _OUT_OF_TOKENS.search(message)
                )
                # Halved, not computed: vLLM stops counting a prompt's tokens once they pass what fits.
                if too_high and limit // 2 >= MIN_REPLY_TOKENS:
                    limit //= 2
                    continue
                outcome = _verdict_on_prompt(413 if too_high else error.status_code, message)
                if outcome is None and self._adapt(error.status_code, message, used):
                    continue
                if outcome is None:
                    self._raise_unless_passing(error.status_code, message)
                    failures += 1
                    self._back_off(failures, message, _retry_after(error.response.headers))
                    continue
            except (openai.APIConnectionError, TimeoutError) as error:
                timed_out = isinstance(error, TimeoutError | openai.APITimeoutError)
                if not self._answered and not timed_out and failures:
                    raise InputError(
                        f"cannot reach {self.address}. Check OPENAI_BASE_URL, and that the server is running."
                    ) from None
                failures += 1
                self._back_off(
                    failures, "no reply in time (--timeout)" if timed_out else "no connection", None
                )
                continue
            except _NoCompletion as error:
                if not self._answered:
                    raise InputError(
                        f"{self.address} did not answer with a chat completion ({error}). "
                        "Check OPENAI_BASE_URL: it usually ends in /v1."
                    ) from None
                failures += 1
                self._back_off(failures, f"a malformed answer ({error})", None)
                continue
            self._answered = True
            outcome |= {
                "max_tokens": limit,
                "parameters": " ".join(filter(None, used.values())),
            }
            reply = self.used[key] = Reply(key=key, item=item, **outcome)
            if reply.end != "prompt too long":  # it cost nothing, and a longer context cures it
                self.replies.add(reply)
            return reply

    def _format_silences_the_model(
        self, form: str | None, outcome: Mapping[str, Any], reasoned: bool
    ) -> bool:
        """Whether an empty answer is the format's fault: it all went into the reasoning, or it is the second."""
        if outcome["end"] != "stop" or form is None:
            return False
        if outcome["text"].strip():
            self._working_formats.add(form)
            return False
        repeated = form in self._empty_formats
        self._empty_formats.add(form)
        return form not in self._working_formats and (reasoned or repeated)

    def _parameters(
        self, used: Mapping[str, str | None], key: str, prompt: str, fields: Mapping[str, str], limit: int
    ) -> dict[str, Any]:
        # One user message: some models take no system message.
        parameters: dict[str, Any] = {
            "model": self.settings.model,
            "messages": [{"role": "user", "content": prompt}],
        }
        if used["format"]:
            parameters["response_format"] = {"type": used["format"]}
        if used["format"] == "json_schema":
            schema = {
                "type": "object",
                "properties": {name: {"type": kind} for name, kind in fields.items()},
                "required": list(fields),
                "additionalProperties": False,
            }
            parameters["response_format"]["json_schema"] = {"name": "reply", "strict": True, "schema": schema}
        # Each request has its own seed, or a retry of the same prompt would get the same reply.
        values = {
            "limit": limit,
            "temperature": self.settings.temperature,
            "seed": int(key[:7], 16),
        }
        for role, value in values.items():
            name = used[role]
            if name:
                parameters[name] = value
        return parameters

    def _read(self, body: str) -> tuple[dict[str, Any], bool]:
        """Return the fields of a reply, and whether reasoning came beside it."""
        # The client does not validate answers: with status 200, an error page would come back as a result.
        try:
            answer = json.loads(body)
            choice, usage = answer["choices"][0], answer.get("usage") or {}
            message, finish = choice.get("message") or {}, choice.get("finish_reason")
            if finish == "error" or choice.get("error"):  # how a gateway passes on its provider's failure
                raise ValueError(finish)
            text = message.get("content") or message.get("refusal") or ""
            if isinstance(text, list):
                text = "".join(
                    part.get("text", "")
                    for part in text
                    if part.get("type", "text") in ("text", "output_text")
                )
            refused = message.get("refusal") or finish == "content_filter"
            text = text.encode(errors="replace").decode()
            outcome = {
                # Local servers take any word as a key, and that word may be in an honest reply.
                "text": text.replace(self._key, "[key]") if len(self._key) >= 16 else text,
                "end": "refused" if refused else "cut off" if finish == "length" else "stop",
                "model": self._redact(str(answer.get("model") or "")),
                "prompt_tokens": int(usage.get("prompt_tokens") or 0),
                "completion_tokens": int(usage.get("completion_tokens") or 0),
            }
            return outcome, bool(message.get("reasoning_content") or message.get("reasoning"))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise _NoCompletion(self._redact(body)[:200] or "an empty body") from None

    def _adapt(self, status: int, message: str, used: Mapping[str, str | None]) -> bool:
        """Drop the parameter that the server objects to. Return whether there is something new to try."""
        if status not in (400, 422, 500, 501) or _BAD_MODEL.search(message) or _is_about_key(message):
            return False
        words = {
            **used,
            "format": used["format"] and "response.format|json.schema|json.object|structured output",
        }
        role = next(
            (role for role, word in words.items() if word and re.search(rf"\b({word})", message, re.I)), None
        )
        if (
            role is None
            and status != 500
            and not self._answered
            and used["format"]
            and not _QUOTA.search(message)
        ):
            role = "format"  # the likeliest cause, where the server names none
        if role is None:
            return False
        self._drop(role, used, f"rejects {used[role]}")
        return True

    def _drop(self, role: str, used: Mapping[str, str | None], fault: str) -> None:
        if self.choices[role][0] == used[role]:  # another request may have found out first
            self.choices[role].pop(0)
            following = self.choices[role][0]
            log.info(f"The server {fault}; " + (f"trying {following}." if following else "leaving it out."))

    def _raise_unless_passing(self, status: int, message: str) -> None:
        # `from None` throughout: the server's own words may hold the key, and --debug would print them.
        if status == 402 or _QUOTA.search(message):
            raise Stop(f"the account's quota is used up ({message})") from None
        if status in (408, 409, 429) or (status >= 500 and not _BAD_MODEL.search(message)):
            return
        if status == 401 or _is_about_key(message):
            fix = "Check OPENAI_API_KEY."
        elif _BAD_MODEL.search(message):
            fix = f"Check --model: '{self.settings.model}' is not available there."
        elif status in (403, 404, 405):
            fix = "Check --model, OPENAI_API_KEY, and OPENAI_BASE_URL, which usually ends in /v1."
        else:
            fix = "Check that --model names a chat model."
        raise InputError(f"{self.address} refused the request ({message}). {fix}") from None

    def _back_off(self, failures: int, cause: str, delay: float | None) -> None:
        """Make every request wait: a rate limit or an outage concerns them all."""
        if failures > RETRIES:
            raise Stop(f"a request failed {failures} times in a row ({cause})") from None
        if delay is None:
            delay = min(FIRST_DELAY * 2 ** (failures - 1), MAX_DELAY / 2) * random.uniform(0.75, 1)
        if delay > MAX_DELAY:
            raise Stop(f"the server asks for a wait of {delay:.0f} s ({cause})") from None
        if time.monotonic() >= self._quiet_until:
            log.info(f"Waiting {delay:.1f} s after {cause}")
        self._quiet_until = max(self._quiet_until, time.monotonic() + delay)

    def _redact(self, text: str) -> str:
        hidden = re.sub(rf"(?<![^\W_]){re.escape(self._key)}(?![^\W_])", "[key]", text)
        for secret in (self._key, *self._query.values()):  # some gateways take their key in the query
            if len(secret) >= 16 and not re.match(r"\d{4}-\d\d-\d\d", secret):  # not Azure's api-version
                hidden = hidden.replace(secret, "[key]")
        return hidden[:600]


class _NoCompletion(Exception):
    pass


def _is_answer(reply: Reply) -> bool:
    return reply.end == "stop" and bool(reply.text.strip())


def _format_of(reply: Reply) -> str | None:
    return next((name for name in _FORMATS if name in reply.parameters), None)


def _read_environment() -> tuple[str, str]:
    url, key = (os.environ.get(name, "").strip() for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY"))
    if not url and not key:
        raise InputError(
            "set OPENAI_API_KEY to use OpenAI, or OPENAI_BASE_URL (and its key, if it needs one) to use "
            "another server. `--backend template` needs neither."
        )
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if url and not valid:
        raise InputError("OPENAI_BASE_URL is not an address. It should look like http://127.0.0.1:8080/v1")
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError("OPENAI_API_KEY holds a space or a character that is not ASCII. Copy the key again.")
    return url or "https://api.openai.com/v1", key or "no-key-given"  # the client insists on a key


def _error_text(body: object) -> str:
    if isinstance(body, dict) and body.get("message"):
        labels = dict.fromkeys(str(body[name]) for name in ("code", "type", "param") if body.get(name))
        return f"{body['message']}" + (f" [{', '.join(labels)}]" if labels else "")
    return str(body or "no message")


def _is_about_key(message: str) -> bool:
    return bool(re.search(r"api[_ ]key", message, re.I))


def _verdict_on_prompt(status: int, message: str) -> dict[str, Any] | None:
    """Turn an error that concerns only this prompt into a reply, so that other facts can go on."""
    if status not in (400, 413):
        return None
    if _OUT_OF_TOKENS.search(message):  # while reasoning, which some servers report as an error
        return {"text": "", "end": "cut off"}
    if re.search(r"content[_ ](filter|policy|management)|invalid_prompt", message, re.I):
        return {"text": message, "end": "refused"}
    if "json_validate_failed" in message:
        return {"text": "invalid JSON, which the server withheld", "end": "stop"}
    if status == 413 or _TOO_LONG.search(message):
        return {"text": message, "end": "prompt too long"}
    return None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d*)?", headers.get(name, "").strip()):
            return float(headers[name]) * unit
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None
