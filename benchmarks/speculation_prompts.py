"""Prompts for speculation.py. Settings are tuned on one set, and reported on the other."""

from typing import NamedTuple


class Prompts(NamedTuple):
    edits: list[str]  # their answers edit or quote them
    chats: list[str]


TUNING = Prompts(
    edits=[
        """Rename the variable `total` to `amount` in this code. Reply with the whole code.

def checkout(cart, coupons, country):
    total = 0
    for item in cart.items:
        total += item.price * item.quantity
    for coupon in coupons:
        if coupon.is_valid(cart):
            total -= coupon.discount
    if country in TAXED_COUNTRIES:
        total *= 1 + tax_rate(country)
    return max(0, round(total, 2))""",
        """Correct the spelling in this text, and change nothing else.

The comittee met on Tuesday to discuss the new libary. Most members agreed that the old building
is too small, and that its roof will need repairs before the winter. The treasurer said that there
is enough money for a survey, but not for an arcitect. A second meeting was set for next month,
when the results of the survey should be availible.""",
    ],
    chats=[
        "Why is the sky blue?",
        "Write a short email that asks my landlord to repair the heating.",
        "How do I reverse a linked list in Python?",
        "What should I see on a weekend in Rome?",
        "Tell me a story about a lighthouse keeper.",
        "What is the difference between a virus and a bacterium?",
        "Give me a recipe for pancakes.",
        "How can I become better at public speaking?",
    ],
)

REPORTED = Prompts(
    edits=[
        """Add type hints to these functions. Reply with the whole code.

def read_scores(path):
    scores = {}
    with open(path) as file:
        for line in file:
            name, value = line.strip().split(",")
            scores[name] = float(value)
    return scores

def best_students(scores, count):
    ranked = sorted(scores, key=scores.get, reverse=True)
    return ranked[:count]""",
        """In this notice, change Friday to Monday wherever it occurs. Reply with the whole notice.

The swimming pool will close at noon on Friday, so that the filters can be replaced. Lessons that
were booked for Friday afternoon will take place a week later, at the usual time. The gym and the
cafe stay open. Members who cannot come to the new lesson may ask for a refund at the front desk,
or by writing to the manager before Friday. We are sorry for the trouble, and thank you for your
patience.""",
        """Set the port to 9090 and the replicas to 5 in this file. Reply with the whole file.

service:
  name: billing-api
  port: 8080
  replicas: 3
database:
  host: postgres.internal
  user: billing
  pool_size: 20
  timeout_seconds: 30
logging:
  level: info
  format: json
  keep_days: 14
alerts:
  channel: payments-on-call
  error_rate_above: 0.02""",
        """Quote, word for word, the clauses of this agreement that concern the tenant.

1. The tenant shall pay the rent on the first day of each month, by transfer to the account that
the owner has named in writing.
2. The owner shall keep the roof, the walls and the drains in good repair.
3. The tenant shall not sublet the flat or any part of it, nor keep an animal there, without the
written consent of the owner.
4. The tenant shall return all keys on the last day of the lease, and leave the flat as clean as it
was found.""",
        """Replace each `var` with `const` or `let`. Reply with the whole code.

function groupByCity(people) {
  var groups = {};
  for (var i = 0; i < people.length; i++) {
    var city = people[i].address.city;
    if (!groups[city]) {
      groups[city] = [];
    }
    groups[city].push(people[i].name);
  }
  return groups;
}""",
    ],
    chats=[
        "Explain how a vaccine trains the immune system.",
        "Write a Python function that checks whether a number is prime, and explain it.",
        "I have a job interview tomorrow. How should I prepare?",
        "What caused the French Revolution?",
        "Write a thank-you note to a colleague who covered for me while I was ill.",
        "How does compound interest work?",
        "Suggest a training plan for my first 10 km run.",
        "What are the pros and cons of electric cars?",
        "Describe how bees make honey.",
        "How do I keep a sourdough starter alive?",
        "What is a database index, and when should I add one?",
        "Plan a birthday party for a child of six.",
        "Why do we have seasons?",
        "Summarise the plot of Hamlet.",
        "How do I get a red wine stain out of a carpet?",
        "What is the difference between weather and climate?",
    ],
)
