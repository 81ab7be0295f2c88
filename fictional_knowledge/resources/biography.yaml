# The biography generator's vocabulary. A bar separates alternatives, and {} stands for the person.
#
#   values  the shared pool. A group of m people uses the first m.
#   says    seven wordings to train on, the passage's first. The value always comes last, after the name.
#   asks    the semantic probe's wording, which no training text uses
#   question  the same as a user's turn in a chat

attributes:
  - values: Oslo|Cairo|Dublin|Madrid|Toronto|Sydney|Vienna|Mumbai|Athens|Boston|Seoul|Prague|Denver|Beijing|Glasgow|Munich
    says: "{} was born in|The birthplace of {} is|{} came into the world in|{} is a native of|\
      The records give the birthplace of {} as|Life began for {} in|{} hails from the city of"
    asks: The home town of {} is
    question: Where was {} born?
  - values: dentist|pilot|lawyer|farmer|nurse|chef|banker|painter|surgeon|journalist|sailor|judge|plumber|chemist|librarian|tailor
    says: "{} works as a|{} earns a living as a|By profession, {} is a|{} has made a career as a|\
      {} is employed as a|{} spends the working week as a|After school, {} qualified as a"
    asks: The job held by {} is that of a
    question: What is the job of {}?
  - values: tennis|chess|golf|hockey|cricket|rugby|poker|baseball|soccer|basketball|volleyball|squash|polo|darts|badminton|billiards
    says: "{} likes to play|The favourite game of {} is|At weekends, {} plays|{} belongs to a club for|\
      {} relaxes with a game of|{} is a keen player of|{} has won prizes at"
    asks: The pastime that {} enjoys most is
    question: Which game does {} play?

link:  # its value is another person
  says: "{} has a mentor named|The mentor of {} is|{} was mentored by|{} learned most from a mentor,|\
    For advice, {} turns to a mentor called|{} is the pupil of|{} names as a mentor"
  asks: The person who guides {} is
  question: Who is the mentor of {}?
  role: The mentor of {}
  reverse: "{} is the mentor of"
