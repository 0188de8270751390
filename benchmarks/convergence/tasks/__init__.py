"""The tasks, by the names that the studies' configs use."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.convergence.study import Setting
from benchmarks.convergence.tasks.chats import Chat, WholeChat
from benchmarks.convergence.tasks.diffusion import Denoising
from benchmarks.convergence.tasks.generation import Cola, E2e, E2eSeq2Seq, Gsm8k, Nl2Bash, Notes, Utility
from benchmarks.convergence.tasks.heads import (
    ColaHead,
    LengthHead,
    RatingHead,
    SlotsHead,
    SpanHead,
    UtilityHead,
)
from benchmarks.convergence.tasks.pictures import Digits, DigitsWithHeldNorms
from benchmarks.convergence.tasks.plain_text import PackedGsm8k, WholeNl2Bash, WikiParagraphs, WikiSentences
from benchmarks.convergence.tasks.preferences import Dpo, Reranking
from benchmarks.convergence.tasks.retrieval import Retrieval
from benchmarks.convergence.tasks.scenes import DecoderSegmentation, Detection, PatchSegmentation
from benchmarks.convergence.tasks.speech import Dictation, SpokenDigits
from benchmarks.convergence.tasks.task import Task

TASKS: dict[str, Callable[[Setting, Path, str], Task]] = {
    "gsm8k": Gsm8k,
    "nl2bash": Nl2Bash,
    "utility": Utility,
    "e2e": E2e,
    "e2e-seq2seq": E2eSeq2Seq,
    "chat": Chat,
    "chat-whole": WholeChat,
    "cola": Cola,
    "notes": Notes,
    "nl2bash-whole": WholeNl2Bash,
    "gsm8k-packed": PackedGsm8k,
    "wiki-sentences": WikiSentences,
    "wiki-paragraphs": WikiParagraphs,
    "utility-head": UtilityHead,
    "cola-head": ColaHead,
    "rating-head": RatingHead,
    "length-head": LengthHead,
    "slots-head": SlotsHead,
    "span-head": SpanHead,
    "retrieval": Retrieval,
    "digits-head": DigitsWithHeldNorms,
    "digits-batchnorm": Digits,
    "detection": Detection,
    "segments-patches": PatchSegmentation,
    "segments-decoder": DecoderSegmentation,
    "speech-head": SpokenDigits,
    "dictation": Dictation,
    "dpo": Dpo,
    "reranking": Reranking,
    "denoising": Denoising,
}
