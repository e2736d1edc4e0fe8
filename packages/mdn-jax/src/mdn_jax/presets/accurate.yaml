about: Mixtures, a spline flow and learned likelihoods, among which validation chooses; two moons if you name no data
train:
  data: {task: two_moons}
  model: {ensemble: [joint, joint, flow, likelihood, likelihood, likelihood], screen: true}
  eval: {simulations: 200, draws: 250}
