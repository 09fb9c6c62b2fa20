"""Each provider's wire format: how it reads a request, what it refuses, and how it answers."""

import base64
import hashlib
import json
import uuid
from dataclasses import dataclass, field

from provider_faults import Refusal, anthropic, google, openai, openrouter


@dataclass(frozen=True)
class Thinking:
    text: str


@dataclass
class Answer:
    """What the model made. `input` includes `cached` and `written`; `output` includes thinking."""

    request: object
    parts: list
    input: int
    cached: int
    written: int
    output: int
    cut: bool
    tier: str
    metered: bool
    cost: float = 0
    thoughts: dict = field(default_factory=dict)

    def __post_init__(self):
        self.body, self.fault = self.request.body, self.request.fault
        self.text = "".join(part for part in self.parts if isinstance(part, str))
        self.calls = [part for part in self.parts if isinstance(part, tuple)]
        self.thinking = [part.text for part in self.parts if isinstance(part, Thinking)]
        self.thinking += ["Hm \ud83d"] * (self.fault == "surrogate")
        self.reasoning = self.output * 3 // 4 if self.thinking else 0

    def ending(self, stop, calls, cut, refusal):
        return (
            refusal
            if self.fault == "refusal"
            else cut
            if self.cut
            else calls
            if self.calls
            else stop
        )


def new_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:20]}"


def sign(*values):
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).digest()
    return base64.b64encode(digest[:12]).decode()


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def given(**fields):
    return {name: value for name, value in fields.items() if value}


class Format:
    history, stream_type, writes_cache = "messages", "text/event-stream", False

    def streams(self, request):
        return bool(request.body.get("stream"))

    def turns(self, messages):
        return sum(message.get("role") in ("assistant", "model") for message in messages)

    def check(self, body, thoughts):
        pass

    def frame(self, event):
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"


class Chat(Format):
    """OpenAI's, with the reasoning_content that DeepSeek, vLLM and SGLang add."""

    error_event = openai(
        500, "The server had an error processing your request.", None, "server_error"
    )[1]

    def cap(self, body):
        return body.get("max_completion_tokens") or body.get("max_tokens")

    def frame(self, event):
        return super().frame(event) if event else "data: [DONE]\n\n"

    def message(self, a):
        calls = [
            {"id": new_id("call"), "type": "function", "function": {"name": n, "arguments": text}}
            for n, text in a.calls
        ]
        more = given(reasoning_content="".join(a.thinking), tool_calls=calls)
        return {"role": "assistant", "content": a.text or None} | more

    def usage(self, a):
        return {
            "prompt_tokens": a.input,
            "completion_tokens": a.output,
            "total_tokens": a.input + a.output,
            "prompt_tokens_details": {"cached_tokens": a.cached},
            "completion_tokens_details": {"reasoning_tokens": a.reasoning},
        }

    def head(self, a):
        return {
            "id": new_id("chatcmpl"),
            "created": 1,
            "model": a.body["model"],
            "service_tier": a.tier,
        }

    def whole(self, a):
        ending = a.ending("stop", "tool_calls", "length", "content_filter")
        choice = {"index": 0, "message": self.message(a), "finish_reason": ending}
        body = self.head(a) | {"object": "chat.completion", "choices": [choice]}
        return body | given(usage=a.metered and self.usage(a))

    def reports_usage(self, a):
        return a.metered and (a.body.get("stream_options") or {}).get("include_usage")

    def events(self, a):
        head, message = self.head(a) | {"object": "chat.completion.chunk"}, self.message(a)
        deltas = [{"role": "assistant", "content": ""}]
        for detail in message.get(
            "reasoning_details", []
        ):  # the text in pieces, the signature last
            bare = {key: detail[key] for key in ("type", "format", "index")}
            for text in halves(detail["text"]):
                deltas.append({"reasoning": text, "reasoning_details": [bare | {"text": text}]})
            deltas.append({"reasoning_details": [bare | {"signature": detail["signature"]}]})
        for key in ("reasoning_content", "content"):
            deltas += [{key: text} for text in halves(message.get(key) or "") if text]
        for index, made in enumerate(message.get("tool_calls", [])):
            start = made | {"index": index, "function": made["function"] | {"arguments": ""}}
            pieces = halves(made["function"]["arguments"])
            rest = [{"index": index, "function": {"arguments": text}} for text in pieces]
            deltas += [{"tool_calls": [piece]} for piece in (start, *rest)]
        for delta in [*deltas, {}]:
            ending = None if delta else a.ending("stop", "tool_calls", "length", "content_filter")
            yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": ending}]}
        if self.reports_usage(a):
            yield head | {"choices": [], "usage": self.usage(a)}
        yield None


class OpenRouter(Chat):
    writes_cache = True
    failure = openrouter(502, "Provider returned error", provider_name="Anthropic")[1]
    error_event = failure | {
        "id": "gen-1",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "anthropic/claude-fable-5.2",
        "choices": [{"index": 0, "delta": {"content": ""}, "finish_reason": "error"}],
    }

    def message(self, a):
        message = super().message(a)
        if text := message.pop("reasoning_content", None):
            kind = {"type": "reasoning.text", "format": "anthropic-claude-v1"}
            details = [
                kind | {"index": i, "text": thought, "signature": sign(thought)}
                for i, thought in enumerate(a.thinking)
            ]
            message |= {"reasoning": text, "reasoning_details": details}
            if a.calls and a.fault != "surrogate":
                a.thoughts[message["tool_calls"][0]["id"]] = details
        return message

    def check(self, body, thoughts):
        """The latest turn's details must be back, whole or in the pieces of their stream."""
        turn = next((m for m in reversed(body["messages"]) if m["role"] == "assistant"), {})
        sent = thoughts.get((turn.get("tool_calls") or [{}])[0].get("id"), [])
        back = turn.get("reasoning_details") or []
        for key in ("text", "signature") if sent else ():
            if "".join(d.get(key) or "" for d in back) != "".join(d[key] for d in sent):
                said = "Expected `thinking` or `redacted_thinking`, but found `tool_use`."
                raw = json.dumps(anthropic(400, f"messages.1.content.0.type: {said}")[1])
                response = openrouter(
                    400, "Provider returned error", raw=raw, provider_name="Anthropic"
                )
                raise Refusal("lost_reasoning", *response)

    def usage(self, a):
        details = {"cached_tokens": a.cached, "cache_write_tokens": a.written}
        return super().usage(a) | {
            "prompt_tokens_details": details,
            "cost": a.cost,
            "is_byok": False,
        }

    def head(self, a):
        return {
            "id": new_id("gen"),
            "created": 1,
            "model": a.body["model"],
            "provider": "Anthropic",
        }

    def reports_usage(self, a):
        return a.metered

    def whole(self, a):
        return self.failure if a.fault == "error_in_200" else super().whole(a)


class Responses(Format):
    history = "input"
    error_event = (
        {"type": "error", "sequence_number": 99}
        | Chat.error_event
        | {"code": "server_error", "message": Chat.error_event["error"]["message"], "param": None}
    )

    def cap(self, body):
        return body.get("max_output_tokens")

    def turns(self, items):
        made = [
            i.get("role") == "assistant" or i.get("type") in ("function_call", "reasoning")
            for i in items
        ]
        return sum(now and not before for before, now in zip([False, *made], made, strict=False))

    def item(self, part):
        if isinstance(part, Thinking):
            summary = [{"type": "summary_text", "text": part.text}]
            return {
                "type": "reasoning",
                "id": new_id("rs"),
                "summary": summary,
                "encrypted_content": sign(part.text),
            }
        if isinstance(part, str):
            content = [{"type": "output_text", "text": part, "annotations": []}]
            return {
                "type": "message",
                "id": new_id("msg"),
                "status": "completed",
                "role": "assistant",
                "content": content,
            }
        ids = {"id": new_id("fc"), "call_id": new_id("call"), "status": "completed"}
        return {"type": "function_call", "name": part[0], "arguments": part[1]} | ids

    def whole(self, a):
        reason = a.ending(None, None, "max_output_tokens", "content_filter")
        usage = {
            "input_tokens": a.input,
            "input_tokens_details": {"cached_tokens": a.cached, "cache_write_tokens": 0},
            "output_tokens": a.output,
            "output_tokens_details": {"reasoning_tokens": a.reasoning},
            "total_tokens": a.input + a.output,
        }
        return {
            "id": new_id("resp"),
            "object": "response",
            "created_at": 1,
            "model": a.body["model"],
            "status": "incomplete" if reason else "completed",
            "error": None,
            "incomplete_details": reason and {"reason": reason},
            "output": [self.item(part) for part in a.parts],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "service_tier": a.tier,
            "usage": usage if a.metered else None,
        }

    def events(self, a):
        whole = self.whole(a)
        begun = whole | {
            "status": "in_progress",
            "output": [],
            "usage": None,
            "incomplete_details": None,
        }
        events = [("created", {"response": begun})]
        for index, item in enumerate(whole["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            if item["type"] == "function_call":
                empty, kind, text = {"arguments": ""}, "function_call_arguments", item["arguments"]
            elif item["type"] == "message":
                empty, kind, text = {"content": []}, "output_text", item["content"][0]["text"]
                at |= {"content_index": 0, "logprobs": []}
            else:
                empty, kind, text = (
                    {"summary": []},
                    "reasoning_summary_text",
                    item["summary"][0]["text"],
                )
                at |= {"summary_index": 0}
            events.append(("output_item.added", {"output_index": index, "item": item | empty}))
            if kind == "output_text":
                events.append(
                    ("content_part.added", at | {"part": item["content"][0] | {"text": ""}})
                )
            events += [(f"{kind}.delta", at | {"delta": piece}) for piece in halves(text)]
            events.append(("output_item.done", {"output_index": index, "item": item}))
        for number, (kind, event) in enumerate([*events, (whole["status"], {"response": whole})]):
            yield {"type": f"response.{kind}", "sequence_number": number} | event


def plain(content):
    """Content as a signature covers it: as blocks, with no thinking and no cache marks."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    return [
        {k: plain(v) if k == "content" else v for k, v in block.items() if k != "cache_control"}
        for block in blocks
        if block.get("type") != "thinking"
    ]


class Anthropic(Format):
    writes_cache = True
    error_event = anthropic(529, "Overloaded", "overloaded_error")[1]

    def cap(self, body):
        return body["max_tokens"]

    def signature(self, body, turn, before, text):
        """One half covers the block and its place in the turn, and one all that came earlier."""
        history = [
            (message["role"], plain(message["content"])) for message in body["messages"][:turn]
        ]
        place = sign(text, [block["type"] for block in before])
        return place + sign(plain(body.get("system")), plain(body.get("tools")), history)

    def check(self, body, thoughts):
        binding = (body.get("thinking") or {}).get("block_binding") or {}
        for turn, message in enumerate(body["messages"]):
            blocks = message["content"] if isinstance(message["content"], list) else []
            for i, block in enumerate(blocks):
                if block["type"] != "thinking":
                    continue
                right, got = (
                    self.signature(body, turn, blocks[:i], block["thinking"]),
                    block.get("signature", ""),
                )
                if got[:16] != right[:16]:
                    name, said = (
                        "changed_thinking",
                        (
                            "`thinking` or `redacted_thinking` blocks in the latest assistant message "
                            "cannot be modified. These blocks must remain as they were in the original "
                            "response."
                        ),
                    )
                elif got != right and binding.get("prefix_mismatch_behavior") != "drop_block":
                    name, said = (
                        "stale_signature",
                        (
                            "Invalid `signature` in `thinking` block. "
                            "The block is bound to a different conversation."
                        ),
                    )
                else:
                    continue
                raise Refusal(name, *anthropic(400, f"messages.{turn}.content.{i}: {said}"))

    def whole(self, a):
        blocks = []
        for part in a.parts:
            if isinstance(part, Thinking):
                signature = self.signature(a.body, None, blocks, part.text)
                blocks.append({"type": "thinking", "thinking": part.text, "signature": signature})
            elif isinstance(part, str):
                blocks.append({"type": "text", "text": part})
            else:
                use = {"id": new_id("toolu"), "name": part[0], "input": json.loads(part[1])}
                blocks.append({"type": "tool_use"} | use)
        usage = {
            "input_tokens": a.input - a.cached - a.written,
            "cache_read_input_tokens": a.cached,
            "cache_creation_input_tokens": a.written,
            "output_tokens": a.output,
            "service_tier": "standard",
        }
        ending = a.ending("end_turn", "tool_use", "max_tokens", "refusal")
        head = {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": a.body["model"],
        }
        rest = {"content": blocks, "stop_reason": ending, "stop_sequence": None}
        return head | rest | given(usage=a.metered and usage)

    def events(self, a):
        whole = self.whole(a)
        early = given(usage=a.metered and whole["usage"] | {"output_tokens": 1})
        yield {
            "type": "message_start",
            "message": whole | {"content": [], "stop_reason": None} | early,
        }
        for index, block in enumerate(whole["content"]):
            if (kind := block["type"]) == "tool_use":
                empty, pieces = {"input": {}}, halves(json.dumps(block["input"]))
                deltas = [{"type": "input_json_delta", "partial_json": text} for text in pieces]
            else:
                empty = {key: "" for key in block if key != "type"}
                deltas = [{"type": f"{kind}_delta", kind: text} for text in halves(block[kind])]
            if kind == "thinking":
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            yield {"type": "content_block_stop", "index": index}
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": ending} | given(usage=whole.get("usage"))
        yield {"type": "message_stop"}


class Gemini(Format):
    history = "contents"
    error_event = google(503, "The model is overloaded. Please try again later.", "UNAVAILABLE")[1]
    skip = "skip_thought_signature_validator"  # Google's stand-in for a call that it did not make

    def streams(self, request):
        return ":streamGenerateContent" in request.path

    def cap(self, body):
        config = body.get("generationConfig") or body.get("generation_config") or {}
        return config.get("maxOutputTokens") or config.get("max_output_tokens")

    def check(self, body, thoughts):
        """Since the user last wrote, the first call of each step must have its signature."""
        for turn in reversed(body["contents"]):
            if turn.get("role") != "model" and any("text" in part for part in turn["parts"]):
                return
            for part in turn["parts"]:
                if made := part.get("functionCall") or part.get("function_call"):
                    got = part.get("thoughtSignature") or part.get("thought_signature")
                    if not got:
                        said = "Function call is missing a thought_signature in functionCall parts."
                        raise Refusal("lost_signature", *google(400, said))
                    stand_ins = self.skip, base64.b64encode(self.skip.encode()).decode()
                    if got not in (sign(made["name"]), *stand_ins):
                        raise Refusal("bad_signature", *google(400, "Corrupted thought signature."))
                    break

    def whole(self, a):
        parts, signed = [], False
        for part in a.parts:
            if isinstance(part, tuple):
                made = {"functionCall": {"name": part[0], "args": json.loads(part[1])}}
                parts.append(made | given(thoughtSignature=not signed and sign(part[0])))
                signed = True
            else:
                parts.append(
                    {"text": part}
                    if isinstance(part, str)
                    else {"text": part.text, "thought": True}
                )
        candidate = {"content": {"role": "model"} | given(parts=parts), "index": 0}
        candidate["finishReason"] = a.ending("STOP", "STOP", "MAX_TOKENS", "SAFETY")
        thought = a.reasoning
        if a.fault == "malformed_call":
            said = "Malformed function call: print(default_api.bash(command="
            candidate = {
                "finishReason": "MALFORMED_FUNCTION_CALL",
                "finishMessage": said,
                "index": 0,
            }
            thought = a.output
        body = {"candidates": [candidate]}
        if a.fault == "blocked_prompt":
            body = {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}
        usage = given(
            promptTokenCount=a.input,
            cachedContentTokenCount=a.cached,
            candidatesTokenCount=a.output - thought,
            thoughtsTokenCount=thought,
            totalTokenCount=a.input + a.output,
        )
        body |= {"modelVersion": "gemini-3.1-pro-preview", "responseId": new_id("r")}
        return body | given(usageMetadata=a.metered and usage)

    def events(self, a):
        whole = self.whole(a)
        last = whole.get("candidates", [{}])[0]
        if parts := last.get("content", {}).get("parts"):
            early = given(
                usageMetadata=a.metered
                and {"promptTokenCount": a.input, "totalTokenCount": a.input}
            )
            for part in parts:
                yield (
                    whole
                    | early
                    | {"candidates": [{"content": {"role": "model", "parts": [part]}, "index": 0}]}
                )
            last["content"] = {"role": "model", "parts": [{"text": ""}]}
        yield whole


class Ollama(Format):
    stream_type = "application/x-ndjson"
    error_event = {"error": "an error was encountered while running the model: unexpected EOF"}

    def streams(self, request):
        return request.body.get("stream", True)

    def cap(self, body):
        return max(0, body.get("options", {}).get("num_predict") or 0) or None

    def frame(self, event):
        return json.dumps(event) + "\n"

    def whole(self, a):
        calls = [{"function": {"name": n, "arguments": json.loads(text)}} for n, text in a.calls]
        more = given(thinking="".join(a.thinking), tool_calls=calls)
        return {
            "model": a.body["model"],
            "created_at": "2026-01-01T00:00:00Z",
            "message": {"role": "assistant", "content": a.text} | more,
            "done": True,
            "done_reason": "length" if a.cut else "stop",
        } | ({"prompt_eval_count": a.input, "eval_count": a.output} if a.metered else {})

    def events(self, a):
        whole, empty = self.whole(a), {"role": "assistant", "content": ""}
        head = {"model": whole["model"], "created_at": whole["created_at"], "done": False}
        for key in ("thinking", "content", "tool_calls"):
            if value := whole["message"].get(key):
                yield head | {"message": empty | {key: value}}
        yield whole | {"message": empty}


PATHS = {
    "/api/v1/chat/completions": OpenRouter(),
    "/v1/chat/completions": Chat(),
    "/v1/responses": Responses(),
    "/v1/messages": Anthropic(),
    "/v1beta/models/": Gemini(),
    "/api/chat": Ollama(),
}


def format_at(path):
    """By path, as litellm sends some of OpenAI's models to Responses of its own accord."""
    return next(wire for start, wire in PATHS.items() if path.startswith(start))
