"""Prompts that no head is trained on. A language model wrote each singly.

Choices about training may be made on VALIDATION. TEST is for one measurement of a finished head.
Stars mark the words that name a prompt's topic, and no training prompt may hold one of those.
"""

import re

_VALIDATION = """
My *sourdough* *loaves* keep coming out flat. Where am I going wrong?
In what way does a *lighthouse* keep ships safe at night?
Draft a polite note asking my *landlord* to return the deposit.
I have a job *interview* at a *bakery* tomorrow, so help me prepare.
Could you walk me through the rules of *chess*?
Plan a weekend in *Kyoto* for someone who loves *temples*.
Our *cat* scratches the *sofa* all day. Suggest a fix.
Who were the *Vikings*, and where did they sail?
Make up a *bedtime* tale in which a *dragon* loses its keys.
Help me understand where *rainbows* come from.
A *neighbour*'s late parties keep me awake. Which approach is best?
Name some good *birthday* presents for a ten-year-old.
Please compose a thank-you card for a *retiring* bus driver.
Where does *honey* come from, and does it ever spoil?
Convince me to pick up *Portuguese* as a second language.
Imagine you are a *pirate* captain greeting a new crew.
In *SQL*, which query finds the customers who never placed an order?
Show me a *Bash* script to *rename* every file in a folder.
I need Python code to convert *Celsius* into *Fahrenheit*.
A *crate* holds 24 bottles. If I buy 3 crates and break 5 bottles, how many remain?
When is it worth repairing an old *wristwatch*?
Review an imaginary *hotel* by the sea, as an unhappy guest.
Was the *printing* press really such a big deal?
Teach me to fold an *origami* crane.
My *tooth* aches whenever I drink something cold. Should I see a *dentist*?
Come up with slogans for a shop that sells *umbrellas*.
Can *penguins* survive outside *Antarctica*?
Talk me through *moving house* with very little notice.
Which is the better hobby, *pottery* or *stamp* collecting?
Put together a packing checklist for a *sailing* trip.
Do *dreams* serve any purpose?
Rewrite this more formally: hey, the *parcel* is late again and I'm fed up.
"""
_TEST = """
My homemade *candles* burn a hole down the middle. What did I get wrong?
The *zipper* on my jacket splits open behind the slider. Can it be saved?
By what means does an *elevator* stop itself from falling?
What keeps a *submarine* from sinking to the bottom?
Draft a short notice telling residents that the *car park* will close on Monday.
Word a friendly reminder to someone who still has my *ladder*.
I've been called for *jury* duty next week, so tell me what to expect.
Tomorrow is my first shift as a *cashier*. Get me ready for it.
Could you go over how a game of *dominoes* is played?
I've never been *bowling*. How does the scoring work?
Sketch out two days in *Istanbul* for someone who enjoys *bazaars*.
We have one afternoon in *Lisbon* with my grandmother. Where should we go?
Our *hamster* chews the bars of its cage all night. Any remedy?
*Moths* have got into my *wardrobe*. Suggest a way to be rid of them.
Who were the *samurai*, and what became of them?
What went wrong on the *Titanic*?
Invent a tale in which a *mermaid* opens a post office.
Spin me a yarn where a *scarecrow* takes the night off.
Help me see why an *echo* happens.
I never understood how a *mirror* flips things. Clear it up for me.
My husband *snores* like a tractor. What are our options?
A *roommate* helps himself to my things. How do I bring it up?
Name a few *Halloween* *costumes* that twins could wear.
Think of some things to put in a *time capsule*.
Please compose a note congratulating my niece on passing her *driving test*.
Pen a few lines of farewell to the *barber* who is closing his shop.
Where does *cork* come from, and can it run out?
How are *pearls* formed, and why do they cost so much?
Persuade me to give *sign language* a try.
Talk me out of getting a *tattoo*.
Pretend you are a *wizard* turning down an apprentice.
Act as an *auctioneer* selling a very ordinary spoon.
In *Git*, which command undoes my last commit?
Which *Excel* formula looks up a price from another sheet?
Show me a *PowerShell* line to list the services that are stopped.
Give me a *regex* that matches a *postcode*.
I need Python code to roll two *dice* and print the result.
In C, how would I tell whether a year is a *leap year*?
A jar holds 45 *marbles*. If I give 8 to each of 4 children, how many are left?
A *ribbon* is 90 cm long and I cut off three pieces of 12 cm. What length remains?
When does it make sense to rent a *storage unit*?
At what point should I replace my *spectacles* with *contact lenses*?
Review an imaginary *circus*, as a delighted visitor.
Describe a made-up *perfume* the way a snob would.
Was the *Panama* *Canal* really worth the trouble?
Did the *gold rush* make anybody rich?
Teach me to *whistle* with two fingers.
Take me through *braiding* a rope from three strands.
My *ears* have been *ringing* since Saturday. Ought I to get them checked?
I get *seasick* on every *ferry*. Does anything help?
Come up with a motto for a firm of *locksmiths*.
Brainstorm some taglines for a brand of *socks*.
Can an *octopus* live out of water?
Do *kangaroos* ever walk backwards?
Talk me through replacing a lost *passport* in a hurry.
There's a *power cut* on our street. What comes first?
Which is more fun for a beginner, *archery* or *fencing*?
Should I buy a *dishwasher* or carry on by hand?
Put together a checklist for a first evening of *babysitting*.
Draw up a list of what to bring to a *sauna*.
Does *yawning* have any use?
Are *fingerprints* truly unique?
Make this sound more professional: the *photocopier* is broken again and nobody cares.
Say this more kindly: your *karaoke* was awful and everyone left.
"""
VALIDATION, TEST = (text.replace("*", "").strip().splitlines() for text in (_VALIDATION, _TEST))

_TOPICS = [word.removesuffix("s") for word in re.findall(r"\*(.+?)\*", _VALIDATION + _TEST)]
_MENTION = re.compile(rf"\b({'|'.join(_TOPICS)})(s|es|ing)?\b", re.IGNORECASE)


def shares_topic(prompt: str) -> bool:
    return _MENTION.search(prompt) is not None
