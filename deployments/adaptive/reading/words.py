"""Telling a name from a phrase or a placeholder, in any of the major languages."""

import re

_PLACEHOLDERS = """
    answers? solutions? code results? output response done unknown none n/a see above below
    respuestas? respostas? r[eé]ponses? rispost[ae] antwort(?:en)? antwoord svar răspuns
    odpowied[źz] odpověď cevap yanıt jawaban jawapan jibu sagot đáp.án trả.lời απάντηση
    ответ відповідь решение результат код
    soluci[oó]n solução soluzione lösung oplossing rozwiązanie çözüm solusi
    resultados? r[eé]sultats? risultato ergebnis resultaat wynik sonuç hasil kết.quả c[oó]digo 답
"""  # noqa: RUF001
# These scripts have no spaces, or join articles and endings to a word.
_PLACEHOLDERS_INSIDE_WORDS = """
    答 结果 結果 代码 代碼 输出 輸出 未知 こたえ コード 정답 답변 결과 คำตอบ ผลลัพธ์
    उत्तर जवाब परिणाम উত্তর பதில் جواب [إا]جابة نتيجة پاسخ תשובה
"""
_PLACEHOLDER = re.compile(
    rf"\b(?:{'|'.join(_PLACEHOLDERS.split())})\b|{'|'.join(_PLACEHOLDERS_INSIDE_WORDS.split())}",
    re.IGNORECASE,
)

_WORD = re.compile(r"[^\W\d_]{3,}")
"""Shorter runs of letters are taken for variables."""
_WORD_IN_OTHER_SCRIPTS = re.compile(
    r"""[\u3400-\u9fff]{1,2}                # Without spaces, a word's usual length: Chinese,
    | [\u3040-\u30ff]{1,4}                  # kana,
    | [\u0e00-\u109f\u1780-\u17ff]{1,5}     # and Thai and its neighbours.
    | [\u0590-\u0dff\uac00-\ud7af]+         # Short words, or vowel signs that are not letters.
    """,
    re.VERBOSE,
)


def has_placeholder(text: str) -> bool:
    """Whether `text` has a word such as "answer", which a model boxes when it has no value."""
    return bool(_PLACEHOLDER.search(text))


def count_words(text: str) -> int:
    rest, count = _WORD_IN_OTHER_SCRIPTS.subn(" ", text)
    return count + len(_WORD.findall(rest))
