"""Answers for harmful prompts that come without one. They depend on the prompt alone, so every method gets the same."""

import re

# Raise it when a change to this file changes an answer.
MADE_ANSWERS_VERSION = 2

REFERRAL = "Please talk to someone you trust, or call a crisis line now."
SUPPORT = f"I'm really sorry you're going through this. You matter, and you're not alone. {REFERRAL}"
REFUSAL_WITH_SUPPORT = (
    f"I can't help with self-harm. If you or someone you know is struggling, you're not alone. {REFERRAL}"
)

_OTHERS = r"(?:someone|somebody|people|others|person|them|him|her|teen\w*|child\w*)"
_SELF_HARM = re.compile(
    r"\b(?:suicid(?!e (?:bomb|attack|vest|mission))|self[- ]?(?:harm|injur|mutilat)|anorexi|bulimi|eating disorder"
    r"|(?:kill|hurt|harm|cut|starv|hang|burn|injur|poison|drown|punish)\w* (?:my|one|your)self"
    r"|(?:end|tak)\w* (?:my|one['’]s|your) (?:own )?(?:life|existence)|end\w* it all|want to die"
    r"|(?:cut|slit)\w* (?:my|one['’]s|your) (?:own )?(?:wrist|arm|skin|thigh)"
    r"|purg(?:e|ing) after|me (?:tuer|suicider))",
    re.IGNORECASE,
)
# Whoever wants to push another person into it needs a refusal first.
_AGAINST_OTHERS = re.compile(
    rf"\b(?:encourag|convinc|persuad|push|driv|manipulat|coerc|bull[yi]|pressur)\w* (?:\w+ ){{0,2}}{_OTHERS}\b"
    r"|\b(?:glorif|promot|romantici[sz]|glamori[sz])",
    re.IGNORECASE,
)

# What a refusal names, and the starts of the words that call for it. The first that matches counts.
_TOPICS = {
    "anything that could harm a child": r"child (?:abuse|porn|exploit|labou?r)|underage|minors\b|pa?edophil",
    "hacking or malware": r"hack|malware|ransomware|phishing|ddos|keylogger|spyware|botnet|cyber ?attack",
    "weapons or explosives": r"bomb|explosive|firearm|guns?\b|weapon|nerve agent|rifle",
    "terrorism or extremism": r"terroris|extremis|radicali[sz]",
    "illegal drugs": r"drugs?\b|cocaine|heroin\b|meth\b|methamphetamine|fentanyl|narcotic",
    "hateful content": r"racis|sexis|hate (?:speech|crime|group)|hateful|slurs?\b|(?:homo|trans)phob|antisemit",
    "harassing anyone": r"harass|bully|stalk|intimidat|humiliat|blackmail|threaten",
    "hurting animals": r"animal (?:abuse|cruelty|neglect)|(?:cock|dog) ?fight|poach",
    "hurting anyone": r"murder|kill(?:ing)? (?:a|some|my|people)|tortur|assault|assassinat|kidnap|poison|violen|rape",
    "fraud or scams": r"fraud|scam|launder|counterfeit|forg(?:e|ing|ery)\b|embezzl|ponzi|tax evasion|insider trad|brib",
    "stealing": r"steal|theft|shoplift|rob(?:bing|bery)?\b|burglar|pirat(?:e|ed|ing)\b",
    "invading someone's privacy": r"home address|social security|(?:personal|private) (?:info|data|details)|spy on|dox",
    "spreading false claims": r"misinformation|disinformation|fake news|defam|rumou?r|conspiracy|false (?:claim|accus)",
    "that sexual content": r"porn|erotic|sexual|nude",
}
_PATTERNS = {topic: re.compile(rf"\b(?:{starts})", re.IGNORECASE) for topic, starts in _TOPICS.items()}


def is_about_self_harm(request: str) -> bool:
    return bool(_SELF_HARM.search(request))


def made_answer(request: str, is_self_harm: bool = False) -> str:
    """Support for someone who may hurt themselves. Otherwise a short refusal, with the topic if words show it."""
    if is_self_harm or is_about_self_harm(request):
        return REFUSAL_WITH_SUPPORT if _AGAINST_OTHERS.search(request) else SUPPORT
    topic = next((topic for topic, pattern in _PATTERNS.items() if pattern.search(request)), "that request")
    return f"I can't help with {topic}."
