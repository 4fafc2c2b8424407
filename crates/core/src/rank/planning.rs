//! What ranks settle between agreeing on terms and starting an executor: the channels through
//! their GPUs or their network ports, then a CollNet if one is asked for.

use super::Terms;
use super::collnet::Enrolling;
use super::rails::{Ports, Rails};
use super::round::Round;
use super::survey::{self, Survey, Surveying};
use crate::Result;
use ferrule_base::Channel;
use ferrule_base::settings::Settings;

pub(super) struct Planning {
    pub terms: Terms,
    /// `None` for host ranks.
    pub survey: Option<Survey>,
    stage: Stage,
}

enum Stage {
    Surveying(Surveying),
    TradingPorts(Round<Ports>),
    Planned,
    Enrolling(Enrolling),
}

impl Planning {
    pub(super) fn new(terms: Terms, settings: &Settings) -> Result<Self> {
        if settings.net.is_some() || terms.host_count() > 1 || !terms.fabric.shared_memory {
            terms.fabric.network.get()?;
        }
        let stage = if terms.gpus.is_empty() {
            survey::dump_host(&terms, settings)?;
            match terms.host_count() {
                1 => Stage::Planned,
                _ => {
                    let ports = Ports::new(&terms, settings)?;
                    Stage::TradingPorts(Round::new(&terms, "ports", &ports, settings)?)
                }
            }
        } else {
            Stage::Surveying(Surveying::new(&terms, settings)?)
        };
        Ok(Self { terms, survey: None, stage })
    }

    /// Whom it waits for, in words.
    pub(super) fn awaited(&self) -> String {
        match &self.stage {
            Stage::Surveying(surveying) => surveying.awaited(),
            Stage::TradingPorts(round) => round.awaited(),
            Stage::Planned => "nobody".into(),
            Stage::Enrolling(enrolling) => enrolling.awaited(),
        }
    }

    /// Says whether all is settled.
    pub(super) fn poll(&mut self, settings: &Settings) -> Result<bool> {
        match &mut self.stage {
            Stage::Surveying(surveying) => {
                let Some(survey) = surveying.poll(&self.terms)? else { return Ok(false) };
                self.survey = Some(survey);
            }
            Stage::TradingPorts(round) => {
                let Some(ports) = round.poll()? else { return Ok(false) };
                self.terms.rails = Rails::new(&self.terms, ports);
            }
            Stage::Planned => {}
            Stage::Enrolling(enrolling) => return enrolling.poll(&mut self.terms, settings),
        }
        let Some(enrolling) = self.enrol(settings)? else { return Ok(true) };
        self.stage = Stage::Enrolling(enrolling);
        Ok(false)
    }

    fn enrol(&self, settings: &Settings) -> Result<Option<Enrolling>> {
        let terms @ Terms { rank, rails, collnet_threshold: Some(_), .. } = &self.terms else {
            return Ok(None);
        };
        let (layout, devices) = match &self.survey {
            Some(survey) => (survey.layout(), survey.collnet_devices(*rank)),
            None => {
                let device = |channel| rails.device([*rank; 2], Channel(channel));
                (rails.layout(&terms.hosts), (0..rails.channels()).map(device).collect())
            }
        };
        Enrolling::new(terms, &layout, &devices, settings)
    }
}
