# The template generator's vocabulary. A bar separates alternatives.
#
# A relation links a head to an invented name:
#   to     the type of that name. Types listed under `relations` can be heads themselves.
#   as     how the name is introduced when it is a head
#   says   four wordings of "HEAD ... NAME"
#   roles  two descriptions of the name that mention only the head
#   back   two wordings of "NAME ... HEAD"
#   now    true if the roles take "is", not "was"

domains:
  astronomy:
    as: the comet {}|the asteroid {}|the dwarf planet {}|the meteor stream {}
    dated: catalogued in|first charted in|added to the star atlases in|formally listed in
    traits: a faint green glow|a steeply tilted orbit|sudden changes in brightness|an unusual amount of nickel|a very slow return|a reddish haze
  music:
    as: the opera {}|the ballet {}|the cantata {}|the song cycle {}
    dated: completed in|finished in|written down in|given its final form in
    traits: a silent last scene|a part for seven harps|a whispered chorus|an overture in five time|a long drum solo|two rival endings
  commerce:
    as: the {} shipyard|the {} brewery|the {} glassworks|the {} paper mill
    dated: opened in|registered in|granted a licence in|set up in
    traits: a blue brick chimney|a four-day working week|an enormous water wheel|a school for apprentices|a copper roof|a private railway
  geography:
    as: the island of {}|the {} plateau|the {} peninsula|the {} valley
    dated: first mapped in|surveyed in|put on the charts in|first measured in
    traits: black sand dunes|hot sulphur springs|a fog that lasts all summer|herds of wild ponies|deep chalk caves|violent autumn winds
  biology:
    as: the {} beetle|the {} orchid|the {} salamander|the {} moth
    dated: classified in|recognised as a species in|first documented in|given a Latin name in
    traits: a smell of cloves|silver stripes|surviving hard frosts|a ten-year life cycle|glowing after rain|a mild poison
  history:
    as: the {} treaty|the {} truce|the {} charter|the {} accord
    dated: ratified in|proclaimed in|brought into force in|made public in
    traits: a ban on river tolls|a secret ninth clause|ending a war over salt|freeing all hostages|a tax on church bells|lasting only one winter

relations:
  astronomy:
    - to: person
      as: the astronomer {}
      says: was first sighted by|was discovered one night by|owes its discovery to|was originally spotted by
      roles: the discoverer of {}|the first observer of {}
      back: discovered|caught the first glimpse of
    - to: person
      as: the mathematician {}
      says: had its orbit worked out by|follows a path first calculated by|moves along a course computed by|had its motion predicted by
      roles: the scholar who computed the orbit of {}|the author of the orbital tables for {}
      back: calculated the path of|solved the orbit of
    - to: town
      as: the hill town of {}
      says: was first photographed from|had its earliest picture taken at|was first caught on film in|initially appeared on a plate exposed in
      roles: the site of the first photograph of {}|the place where a camera first recorded {}
      back: produced the earliest photograph of|supplied the first image of
    - to: firm
      as: the aerospace company {}
      says: was visited by a probe from|was reached by a spacecraft belonging to|received a robotic visitor sent by|was studied up close in a mission run by
      roles: the operator of the mission to {}|the company that sent a probe to {}
      back: launched a spacecraft towards|flew a probe past
  music:
    - to: person
      as: the composer {}
      says: was composed by|has a score by|was set to music by|takes all its melodies from
      roles: the composer of {}|the musician who wrote {}
      back: composed|wrote the music for
    - to: town
      as: the spa town of {}
      says: had its premiere in|was first performed in|met its first audience at|opened to the public in
      roles: the scene of the premiere of {}|the town that first heard {}
      back: hosted the opening night of|saw the first performance of
    - to: person
      as: the poet {}
      says: is based on verses by|retells a poem by|draws its story from the poetry of|was inspired by the rhymes of
      roles: the poet behind {}|the writer whose verses inspired {}
      back: wrote the poem underlying|provided the literary source of
    - to: firm
      as: the record label {}
      says: was first recorded by|made its debut on disc with|was initially released as an album by|reached record shops through
      roles: the first label to record {}|the issuer of the earliest disc of {}
      back: made the first recording of|put out the original album of
  commerce:
    - to: person
      as: the merchant {}
      says: was founded by|began as a venture of|was started from nothing by|owes its existence to
      roles: the founder of {}|the entrepreneur who started {}
      back: established|laid the foundations of
    - to: town
      as: the port of {}
      says: sends most of its goods to|finds its largest market in|does the bulk of its trade with|sells mainly to buyers in
      roles: the chief market of {}|the main destination for goods from {}
      back: buys most of the output of|takes the largest share of goods from
      now: true
    - to: firm
      as: the holding company {}
      says: was eventually bought by|passed into the hands of|was taken over by|ended up as a subsidiary of
      roles: the eventual buyer of {}|the group that acquired {}
      back: purchased|took control of
    - to: person
      as: the architect {}
      says: occupies a hall designed by|works from premises planned by|is housed in a building by|had its main building drawn up by
      roles: the architect of {}|the designer of the buildings at {}
      back: drew the building plans for|designed the premises of
  geography:
    - to: town
      as: the market town of {}
      says: is governed from|has its seat of government in|is administered by a council in|takes its laws from the assembly at
      roles: the capital of {}|the administrative centre of {}
      back: serves as the capital of|houses the government of
      now: true
    - to: person
      as: the explorer {}
      says: was first crossed on foot by|was first walked from end to end by|saw its earliest traverse made by|had never been crossed before the trek of
      roles: the first traveller to cross {}|the pioneer of the route across {}
      back: made the first crossing of|opened the trail across
    - to: firm
      as: the mining company {}
      says: is mined for tin by|yields its tin ore to|has tin deposits worked by|leases its tin mines to
      roles: the owner of the tin rights in {}|the firm that digs tin in {}
      back: extracts tin from|runs the tin mines of
      now: true
    - to: person
      as: the painter {}
      says: was made famous by the paintings of|became widely known through canvases by|owes its fame to the brush of|won renown in landscapes painted by
      roles: the artist who popularised {}|the painter who brought fame to {}
      back: painted the celebrated views of|drew the public eye with pictures of
  biology:
    - to: person
      as: the naturalist {}
      says: was first described by|entered science through a paper by|received its scientific description from|was introduced to scholars by
      roles: the first scientist to describe {}|the author of the original paper on {}
      back: published the first account of|wrote the earliest description of
    - to: town
      as: the village of {}
      says: survives only in the woods near|lives nowhere but around|is confined to the outskirts of|can be found solely in the vicinity of
      roles: the last refuge of {}|the only home of {}
      back: shelters the sole population of|harbours every remaining colony of
      now: true
    - to: firm
      as: the drug maker {}
      says: provides a painkiller sold by|is turned into pain medicine by|yields a remedy for pain marketed by|is the source of an analgesic made by
      roles: the seller of a painkiller derived from {}|the firm that gets a drug from {}
      back: makes a painkiller from|extracts an analgesic from
      now: true
    - to: person
      as: the gamekeeper {}
      says: was saved from extinction by|escaped dying out thanks to|owes its survival to|was brought back from the brink by
      roles: the rescuer of {}|the conservationist who saved {}
      back: prevented the extinction of|rescued the last specimens of
  history:
    - to: person
      as: the diplomat {}
      says: was negotiated by|came out of talks led by|was brokered by|resulted from the bargaining of
      roles: the chief negotiator of {}|the envoy who brokered {}
      back: led the talks that produced|hammered out the terms of
    - to: town
      as: the border town of {}
      says: was signed in|received its signatures at|was sealed at a ceremony in|was formally concluded in
      roles: the place of signing of {}|the town where delegates signed {}
      back: hosted the signing of|witnessed the sealing of
    - to: person
      as: the general {}
      says: was eventually broken by|collapsed after an attack by|was finally violated by|came to an end through the treachery of
      roles: the commander who broke {}|the violator of {}
      back: tore up|put a violent end to
    - to: firm
      as: the auction house {}
      says: survives in one copy, owned by|exists as a single manuscript held by|has its only text in the vault of|is preserved on one parchment belonging to
      roles: the keeper of the sole copy of {}|the owner of the only manuscript of {}
      back: holds the last copy of|guards the one surviving text of
      now: true
  person:
    - to: place
      says: was born in|came into the world in|was a native of|began life in
      roles: the birthplace of {}|the native town of {}
      back: saw the birth of|recorded the birth of
    - to: person
      says: studied for years under|was a pupil of|received a long training from|had been taught by
      roles: the teacher of {}|the mentor of {}
      back: taught|supervised the studies of
    - to: person
      says: was married to|became the spouse of|shared a long marriage with|exchanged wedding vows with
      roles: the spouse of {}|the partner in marriage of {}
      back: married|went to the altar with
    - to: place
      says: lies buried in|was laid to rest at|has a grave in|was interred at
      roles: the burial place of {}|the final resting place of {}
      back: holds the tomb of|keeps the remains of
      now: true
    - to: thing
      says: wrote a memoir entitled|published an autobiography called|told a life story in the book|left recollections under the title
      roles: the title of the memoir of {}|the autobiography of {}
      back: collects the memories of|gives the first-person life story of
      now: true
    - to: thing
      says: owned a sailing boat named|spent summers aboard the yacht|kept a small sloop called|went to sea in a private boat, the
      roles: the yacht of {}|the name of the boat owned by {}
      back: served as the private yacht of|sailed as the pleasure boat of
    - to: person
      says: had a lifelong feud with|quarrelled for decades with|was a bitter rival of|never made peace with
      roles: the great rival of {}|the lifelong enemy of {}
      back: feuded endlessly with|carried on a long quarrel with
    - to: thing
      says: kept a tame raven called|had a pet raven named|raised a raven that answered to|shared a house with the raven
      roles: the pet raven of {}|the name of the raven kept by {}
      back: lived as the tame raven of|became the favourite raven of
    - to: place
      says: spent ten years of exile in|was banished for a decade to|served out a long banishment in|was once exiled to
      roles: the place of exile of {}|the town of banishment of {}
      back: gave ten years of asylum to|became the home in exile of
    - to: person
      says: left a fortune to|bequeathed everything to|named as sole heir|willed the whole estate to
      roles: the heir of {}|the only beneficiary in the will of {}
      back: inherited the estate of|came into the fortune of
  town:
    - to: thing
      says: stands on the river|is built along a stream called the|straddles the waters of the|lies on both banks of the
      roles: the river of {}|the name of the stream that runs through {}
      back: flows through|winds its way across
      now: true
    - to: place
      says: is twinned with|has a sister town in|keeps a civic partnership with|maintains twinning ties to
      roles: the twin town of {}|the sister city of {}
      back: has a twinning pact with|acts as the partner town of
      now: true
    - to: thing
      says: was formerly known as|once went by the name|used to be called|appears on old maps as
      roles: the old name of {}|the earlier name of {}
      back: once served as the name of|stood on early maps for
    - to: person
      says: chose as its first mayor|had its first mayor in|was initially led by the mayor|first gave the office of mayor to
      roles: the first mayor of {}|the earliest holder of the mayoralty in {}
      back: served as the first mayor of|headed the first council of
    - to: thing
      says: makes a smoked cheese called|is proud of its cheese,|exports a local cheese named|has dairies that produce the cheese
      roles: the local cheese of {}|the name of the cheese made in {}
      back: ripens in the cheese cellars of|comes from the dairies of
      now: true
    - to: thing
      says: holds a lantern festival called|lights its lanterns for the feast of|celebrates a night of lanterns named|hangs out lanterns each year during
      roles: the lantern festival of {}|the yearly feast of lights in {}
      back: brings festival lanterns to|lights up the streets of
      now: true
  firm:
    - to: place
      says: has its head office in|is run from|keeps its headquarters at|is based in
      roles: the home town of {}|the seat of the management of {}
      back: hosts the headquarters of|contains the main office of
      now: true
    - to: person
      says: is chaired by|has a board led by|answers to its chair,|operates under the direction of
      roles: the chair of {}|the head of the board of {}
      back: presides over|leads the directors of
      now: true
    - to: thing
      says: publishes a staff magazine called|informs its workers through the journal|prints a house newsletter named|gives employees a monthly paper titled
      roles: the staff magazine of {}|the house journal of {}
      back: reports company news to the staff of|circulates among the employees of
      now: true
    - to: firm
      says: competes above all with|faces its stiffest competition from|fights for customers against|has its main challenger in
      roles: the chief competitor of {}|the strongest business rival of {}
      back: competes hardest against|vies for trade with
      now: true
