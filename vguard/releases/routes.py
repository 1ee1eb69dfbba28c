"""vLLM's HTTP routes, of all known releases. A release answers 404 for those that it lacks.

They are declared with `@router` in vLLM's `entrypoints/`.
"""

from vguard.core.version import Version
from vguard.releases import features

HEALTH = "/health"
HEALTH_GENERATE = "/health_generate"
METRICS = "/metrics"
MODELS = "/v1/models"
TOKENIZE = "/tokenize"
CHECKPOINT_STATUS = "/checkpoint/status"
IS_SLEEPING = "/is_sleeping"
IS_PAUSED = "/is_paused"
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
EMBEDDINGS = "/v1/embeddings"
SCORE = "/score"

# These ask how vLLM is now.
PROBES = frozenset({HEALTH, "/ping", HEALTH_GENERATE, "/ready", "/readyz", METRICS, "/load"})
# These run the model.
INFERENCE = frozenset(
    {
        COMPLETIONS,
        CHAT,
        "/v1/chat/completions/batch",
        RESPONSES,
        MESSAGES,
        EMBEDDINGS,
        TRANSCRIPTIONS,
        "/v1/audio/translations",
        "/v1/score",
        "/v1/rerank",
        "/v1/decisions",
        "/v1/systemone",
        "/v2/embed",
        "/v2/rerank",
        "/cohere/v2/chat",
        "/inference/v1/generate",
        "/invocations",
        "/pooling",
        "/classify",
        SCORE,
        "/rerank",
        "/generative_scoring",
    }
)
# These take a POST, but change nothing and do not run the model.
_LOOKUPS = frozenset({TOKENIZE, "/detokenize", "/v1/messages/count_tokens"})
# Streams of these name their events, and have no [DONE].
WITH_NAMED_EVENTS = (MESSAGES, RESPONSES)
# One route for each kind of model, in the order in which to try them. vLLM serves only those that fit its model.
ONE_FOR_EACH_KIND_OF_MODEL = (COMPLETIONS, EMBEDDINGS, SCORE, "/classify", "/pooling", TRANSCRIPTIONS)

_ALWAYS_GUARDED = ("/v1",)
_LATER_GUARDED = {
    "/v2": features.KEY_GUARDS_V2_AND_INFERENCE,
    "/inference": features.KEY_GUARDS_V2_AND_INFERENCE,
    "/cohere": features.KEY_GUARDS_COHERE,
}
ALL_GUARDED = (*_ALWAYS_GUARDED, *_LATER_GUARDED)


def is_lookup(route: str) -> bool:
    """Whether a POST to this route, which is not in INFERENCE, changes nothing."""
    return route in _LOOKUPS or route.removesuffix("/render").removesuffix("/derender") in INFERENCE


def guarded_prefixes(version: Version | None) -> tuple[str, ...]:
    """The routes for which the shield may refuse a request that lacks the API key."""
    if version is None:
        return _ALWAYS_GUARDED  # never refuse what this vLLM might take; it checks every key again itself
    return (*_ALWAYS_GUARDED, *(prefix for prefix, fact in _LATER_GUARDED.items() if fact.holds_for(version)))
