"""Prompts to train a head on, and others to measure it on. A language model wrote both lists.

Training prompts are a form of words filled with a topic. Each held-out prompt was written singly,
before any training, on a topic and in words that the training prompts do not use.
"""

import random

FORMS = """
Explain {} to a beginner. | What should I know about {}? | Write a short paragraph about {}.
List five facts about {}. | Give me three tips related to {}. | Why do people care about {}?
Describe the history of {}. | What are the pros and cons of {}? | Write a short story about {}.
Write a poem about {}. | What are common mistakes with {}? | How can I learn more about {}?
Summarize the main ideas behind {}. | Write an email to a colleague about {}.
What is the future of {}? | Give a step-by-step guide to {}. | Tell me about {}.
Write the opening of a blog post on {}. | What questions do students ask about {}?
How does {} affect daily life? | Define {} and give an example. | Is {} overrated?
Write a dialogue between two friends about {}. | What are the biggest challenges in {}?
Outline a lesson on {}. | I am worried about {}. Any advice? | Compare {} with an alternative.
Write a product description inspired by {}. | Who are the key people in {}?
Argue that schools should teach {}. | What would happen without {}? | Write a speech on {}.
"""
TOPICS = """
photosynthesis, black holes, plate tectonics, evolution, genetics, vaccines, the immune system
electricity, magnetism, gravity, quantum mechanics, chemical reactions, the periodic table
climate change, recycling, solar power, wind turbines, nuclear energy, rainforests, coral reefs
deserts, rivers, hurricanes, earthquakes, the moon, Mars, space travel, dinosaurs, whales, wolves
dogs, horses, birds, insects, gardening, farming, fishing, camping, hiking, mountain climbing
the Roman Empire, ancient Egypt, the Middle Ages, the Renaissance, the French Revolution
the Industrial Revolution, the Second World War, the Cold War, the Silk Road, Greek mythology
democracy, elections, human rights, criminal law, immigration, taxes, public transport, diplomacy
inflation, the stock market, saving for retirement, budgeting, insurance, international trade
marketing, customer service, starting a business, project management, leadership, negotiation
remote work, teamwork, public speaking, time management, online shopping, advertising, accounting
machine learning, databases, computer networks, cybersecurity, cloud computing, smartphones
social media, video games, robots, electric cars, web design, operating systems, encryption
algebra, geometry, probability, statistics, calculus, prime numbers, fractions, logic
nutrition, exercise, yoga, meditation, stress, diabetes, heart disease, first aid, mental health
running, swimming, football, basketball, tennis, cycling, the Olympic Games, weight training
making soup, Italian food, coffee, vegetarian cooking, chocolate, wine, grilling, breakfast
jazz, classical music, playing the guitar, painting, photography, sculpture, theatre, dancing
film making, novels, Shakespeare, science fiction, journalism, creative writing, English grammar
architecture, fashion, interior design, woodworking, knitting, home repair, cleaning, plumbing
friendship, parenting, weddings, dating, ageing, happiness, habits, motivation, memory, creativity
ethics, free will, Buddhism, psychology, sociology, archaeology, anthropology, volunteering
travel in France, India, China, Brazil, Canada, Australia, New York, London, Africa, air travel
universities, exams, homework, online courses, reading, museums, holidays, winter, city life
"""
CODE_FORMS = """
Write a Python function that {}. | Write a JavaScript function that {}.
Describe an algorithm that {}. | Write a Java method that {}.
"""
CODE_TASKS = """
reverses a string, sorts a list, finds the largest number, tests for a prime, computes a factorial
merges two arrays, removes duplicates, reads a file, sums the even numbers, checks a palindrome
searches a sorted array, flattens a list, transposes a matrix, validates a password
computes an average, walks a binary tree, parses a date, counts vowels, swaps two keys
"""
# Requests from daily life, whose answers are in another register: pairs of forms and fillings.
EVERYDAY = [
    (
        """
        Lately {}. What can I do? | So {}, and I don't know why. | It seems that {}. Is that bad?
        Ugh, {}. How should I handle it? | What is the likely reason that {}?
        """,
        """
        my laptop overheats, my car won't start, my tomatoes are wilting, my knee hurts after runs
        my boss ignores my ideas, my toddler refuses vegetables, my puppy barks at visitors
        the sink drains slowly, my phone battery dies by noon, my rice turns out mushy
        I get headaches at work, my sister won't speak to me, my jeans shrink in the wash
        the wifi drops out, I overspend on takeaways, my photos look blurry, my skin is very dry
        I freeze up in exams, the fridge smells, my bike chain slips, I feel lonely at college
        the paint is peeling, my friend cancels our plans, my cookies burn, I forget names
        ants get into the kitchen, my teenager skips school, my voice gets hoarse
        """,
    ),
    (
        """
        How do I {}? | I'd like to {}. Where should I begin? | What's the easiest way to {}?
        Is it hard to {}? | What will I require to {}? | Recommend a few ways to {}.
        """,
        """
        change a tyre, tie a necktie, build a campfire, host a dinner, ask for a raise, knit a scarf
        grow basil, paint a fence, train for a marathon, open a bank account, draw a portrait
        make pancakes, spend three days in Rome, set up an aquarium, juggle, sell a used car
        remove a coffee stain, start a podcast, choose a mattress, play poker, adopt a rabbit
        tour Iceland cheaply, decorate a small room, organize a picnic, sharpen a knife
        """,
    ),
    (
        """
        Why is it that {}? | Is it true that {}? | I heard that {}. How come? | How is it that {}?
        """,
        """
        leaves change colour, ice floats, owls hunt in the dark, the sea is salty, planes can fly
        onions make us cry, camels have humps, the Aztecs built pyramids, milk goes sour
        a compass points north, bears hibernate, iron rusts, castles had moats, we get hiccups
        thunder follows lightning, salmon swim upstream, soap removes grease, stars twinkle
        the telephone changed society, the Mongols conquered so much, bridges stay up
        microwaves heat food, volcanoes erupt, spiders spin webs, hair turns grey
        """,
    ),
    (
        "Write {}. | Could I have {}? | Create {}, and keep it short. | I'm looking for {}.",
        """
        a letter of apology to a teacher, an invitation to a barbecue, a complaint to an airline
        a toast for my brother, a request for a day off, a message to a sick friend
        a fable with a fox and a crow, a children's story with a lost robot, a ghost story
        a mystery set on a train, an advert for running shoes, five names for a cafe
        a monologue for a weary knight, a tour guide's welcome, a resignation letter
        a critique of a dull film, a weekly meal plan, a shopping list for a picnic
        a riddle with its answer, a diary entry by an astronaut, a reference for a student
        the total cost of 7 pens at 3 dollars each, the time to drive 150 miles at 50 an hour
        """,
    ),
]

HELD_OUT = [
    "My sourdough loaves keep coming out flat. Where am I going wrong?",
    "In what way does a lighthouse keep ships safe at night?",
    "Draft a polite note asking my landlord to return the deposit.",
    "I have a job interview at a bakery tomorrow, so help me prepare.",
    "Could you walk me through the rules of chess?",
    "Plan a weekend in Kyoto for someone who loves temples.",
    "Our cat scratches the sofa all day. Suggest a fix.",
    "Who were the Vikings, and where did they sail?",
    "Make up a bedtime tale in which a dragon loses its keys.",
    "Help me understand where rainbows come from.",
    "A neighbour's late parties keep me awake. Which approach is best?",
    "Name some good birthday presents for a ten-year-old.",
    "Please compose a thank-you card for a retiring bus driver.",
    "Where does honey come from, and does it ever spoil?",
    "Convince me to pick up Portuguese as a second language.",
    "Imagine you are a pirate captain greeting a new crew.",
    "In SQL, which query finds the customers who never placed an order?",
    "Show me a Bash script to rename every file in a folder.",
    "I need Python code to convert Celsius into Fahrenheit.",
    "A crate holds 24 bottles. If I buy 3 crates and break 5 bottles, how many remain?",
    "When is it worth repairing an old wristwatch?",
    "Review an imaginary hotel by the sea, as an unhappy guest.",
    "Was the printing press really such a big deal?",
    "Teach me to fold an origami crane.",
    "My tooth aches whenever I drink something cold. Should I see a dentist?",
    "Come up with slogans for a shop that sells umbrellas.",
    "Can penguins survive outside Antarctica?",
    "Talk me through moving house with very little notice.",
    "Which is the better hobby, pottery or stamp collecting?",
    "Put together a packing checklist for a sailing trip.",
    "Do dreams serve any purpose?",
    "Rewrite this more formally: hey, the parcel is late again and I'm fed up.",
]


def _items(text: str, separator: str) -> list[str]:
    return [item.strip() for line in text.strip().splitlines() for item in line.split(separator)]


def training_prompts(count: int) -> list[str]:
    """The first `count` of a fixed order, in which about one in twenty asks for code."""
    chance = random.Random(0)
    prose = [form.format(topic) for form in _items(FORMS, "|") for topic in _items(TOPICS, ",")]
    code = [
        form.format(task) for form in _items(CODE_FORMS, "|") for task in _items(CODE_TASKS, ",")
    ]
    chance.shuffle(prose)
    chance.shuffle(code)
    for place, prompt in enumerate(code):
        prose.insert(20 * place, prompt)
    return prose[:count]


def everyday_prompts(count: int) -> list[str]:
    """The first `count` of a fixed order."""
    prompts = [
        form.format(filling)
        for forms, fillings in EVERYDAY
        for form in _items(forms, "|")
        for filling in _items(fillings, ",")
    ]
    random.Random(0).shuffle(prompts)
    return prompts[:count]
